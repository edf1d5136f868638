#pragma once

#include <millpond/any_resource.hpp>
#include <millpond/caching_pool.hpp>
#include <millpond/default_pool.hpp>
#include <millpond/default_resource.hpp>
#include <millpond/device.hpp>
#include <millpond/device_guard.hpp>
#include <millpond/device_pool.hpp>
#include <millpond/errors.hpp>
#include <millpond/size.hpp>
#include <millpond/statistics_adaptor.hpp>
#include <millpond/stream.hpp>
#include <millpond/stream_ref.hpp>
#include <millpond/version.hpp>
