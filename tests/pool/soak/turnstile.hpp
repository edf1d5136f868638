#pragma once

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

namespace millpond::soak {

enum class activity {
  /// May wait for the whole device, which ruins any capture.
  synchronizing,
  /// Uses the legacy stream, which ruins a blocking stream's capture.
  legacy,
  capture,
  blocking_capture,
};

/// Keeps apart what CUDA doesn't allow together. An activity waits only for those that came before
/// it, so none starves. A thread may have one turn at a time.
class turnstile {
 public:
  class turn {
   public:
    turn(turnstile& owner, activity wanted) : owner_{owner} {
      std::unique_lock lock{owner.mutex_};
      place_ = owner.queue_.insert(owner.queue_.end(), wanted);
      owner.left_.wait(lock, [&] {
        return std::none_of(owner.queue_.begin(), place_, [&](activity earlier) {
          return ruins(earlier, wanted) || ruins(wanted, earlier);
        });
      });
    }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() {
      const std::scoped_lock lock{owner_.mutex_};
      owner_.queue_.erase(place_);
      owner_.left_.notify_all();
    }

   private:
    turnstile& owner_;
    std::list<activity>::iterator place_;
  };

 private:
  static bool ruins(activity culprit, activity victim) {
    if (victim == activity::capture) return culprit == activity::synchronizing;
    return victim == activity::blocking_capture &&
           (culprit == activity::synchronizing || culprit == activity::legacy);
  }

  std::mutex mutex_;
  std::condition_variable left_;
  /// Those under way and those that wait, in order of arrival.
  std::list<activity> queue_;
};

}  // namespace millpond::soak
