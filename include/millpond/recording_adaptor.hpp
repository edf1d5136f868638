#pragma once

namespace millpond {

/// Whose calls name the place of an allocation.
enum class call_sites {
  none,
  /// The innermost native functions outside millpond and the frameworks.
  cpp,
  /// The innermost Python lines outside the frameworks, which takes the GIL. Where a thread runs
  /// no Python, or the package `millpond` isn't imported, it is the same as `cpp`.
  python,
};

}  // namespace millpond
