#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace millpond::simulator {

struct timeline;

/// Runs when a task ends, and is then destroyed with all that it keeps alive. May be empty.
using effect = std::function<void()>;

/// The moment at which the first `position` tasks of a timeline have ended.
struct milestone {
  std::shared_ptr<timeline> line;
  std::uint64_t position = 0;

  [[nodiscard]] bool reached() const;
};

/// Tasks that end in the order they were queued. It outlives its stream while any is pending.
struct timeline {
  struct task {
    milestone after;
    std::uint64_t due_step = 0;
    effect on_end;
    bool parked = false;
  };

  std::deque<task> pending;
  std::uint64_t ended = 0;
  /// The host waits for the tasks up to here, so they don't lag.
  std::uint64_t awaited = 0;
  std::multimap<std::uint64_t, std::shared_ptr<timeline>> waiters;
};

/// Decides when queued work ends. It knows nothing of memory: the checker judges work when it is
/// queued, so a race is found whether or not this run's timing would have shown it.
class scheduler {
 public:
  [[nodiscard]] static milestone end_of(const std::shared_ptr<timeline>& line);

  void queue_wait(const std::shared_ptr<timeline>& line, const milestone& after);
  void queue_work(const std::shared_ptr<timeline>& line, std::uint64_t lag, effect on_end);

  /// A milestone that only `open` reaches.
  [[nodiscard]] static milestone make_gate();
  void open(const milestone& gate);

  void advance(std::uint64_t steps);

  /// Ends all the work before `target`, now or as soon as gates allow.
  void hurry(const milestone& target);

 private:
  void queue(const std::shared_ptr<timeline>& line, timeline::task task);
  void run_ready();
  void run(const std::shared_ptr<timeline>& line);
  bool must_wait(const std::shared_ptr<timeline>& line, timeline::task& task);
  void mark_awaited(const milestone& target);

  std::uint64_t step_ = 0;
  std::multimap<std::uint64_t, std::shared_ptr<timeline>> timers_;
  // A work list, since chains of waiting streams are too long for recursion.
  std::vector<std::shared_ptr<timeline>> ready_;
};

}  // namespace millpond::simulator
