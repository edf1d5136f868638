// The library's private classes share a namespace with the public ones. Two of one name would
// compile apart, and the linker would then give one the other's members. Here they don't compile.

#include <millpond/millpond.hpp>

#include "adaptors/meter.hpp"
#include "pool/mapped_backing.hpp"
#include "pool/neighbours.hpp"
#include "pool/pinned_chunks.hpp"
#include "pool/pool.hpp"
#include "resource/block_map.hpp"
