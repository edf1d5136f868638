#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <memory>
#include <thread>

#include <millpond/detail/framework.hpp>

#include "record/fixture.hpp"

namespace millpond::test {
namespace {

using testing::ExitedWithCode;
using testing::KilledBySignal;

// Gives up after ten seconds, and the test then finds too few.
void idle_until_lines(const std::string& file, std::ptrdiff_t lines) {
  for (int round = 0; round < 2000 && std::ranges::count(text_of(file), '\n') < lines; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
}

TEST_F(recording, a_process_that_is_killed_while_it_hangs_has_lost_nothing) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file};
    for (int step = 0; step < 100; ++step) cycle(recorded, 1);
    idle_until_lines(file, 201);
    // By now the writer sleeps until it is woken.
    std::this_thread::sleep_for(std::chrono::milliseconds{50});
    take(recorded, 2);
    idle_until_lines(file, 202);
    raise(SIGKILL);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGKILL), "");
  EXPECT_EQ(column(file, "Size").size(), 201U);
}

TEST_F(recording, a_process_that_is_killed_at_work_leaves_a_trace_that_replays) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file};
    for (int step = 0; step < 30'000; ++step) cycle(recorded, 256);
    raise(SIGKILL);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGKILL), "");
  EXPECT_GT(std::ranges::count(text_of(file), '\n'), 20'000);
  EXPECT_THAT(command("replay '" + file + "' --simulate 1GiB"), StartsWith("code 0"));
}

TEST_F(recording, a_flight_recorder_that_is_killed_leaves_the_live_blocks) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file, {.flight_events = 2}};
    take(recorded, 900);
    for (int step = 0; step < 10; ++step) cycle(recorded, 1);
    idle_until_lines(file, 4);
    raise(SIGKILL);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGKILL), "");
  EXPECT_THAT(column(file, "Size"), ElementsAre("900", "1", "1"));
}

TEST_F(recording, a_signal_handler_may_exit_while_its_thread_queues_an_event) {
  static std::atomic<bool> interrupted{false};
  const auto program = [&] {
    alarm(20);
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    static host_recorder recorded{numbered_blocks{}, "/dev/fd/" + std::to_string(ends[1])};
    std::signal(SIGTERM, [](int) {
      interrupted = true;
      std::exit(3);  // NOLINT(bugprone-signal-handler): programs do.
    });
    static std::atomic<int> pairs{0};
    std::thread{[ends, worker = pthread_self()] {
      // Nobody reads the pipe yet, so the worker ends up waiting for room in the queue.
      for (int before = 0; pairs < 16'000 || pairs != before;) {
        before = pairs;
        std::this_thread::sleep_for(std::chrono::milliseconds{50});
      }
      pthread_kill(worker, SIGTERM);  // NOLINT(bugprone-bad-signal-to-kill-thread)
      while (!interrupted) std::this_thread::yield();
      for (std::array<char, 4096> rows{}; read(ends[0], rows.data(), rows.size()) > 0;) {
      }
    }}.detach();
    for (;; ++pairs) cycle(recorded, 1);
  };
  EXPECT_EXIT(program(), ExitedWithCode(3), "");
}

TEST_F(recording, a_failure_is_in_the_file_before_the_program_hears_of_it) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file};
    if (fails(recorded)) raise(SIGKILL);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGKILL), "");
  EXPECT_THAT(column(file, "Action"), ElementsAre("allocate failure"));
}

TEST_F(recording, exit_writes_the_frees_of_globals_though_the_pool_is_never_destroyed) {
  const auto program = [&] {
    // Made before the driver is loaded, so it dies after the library has shut down.
    static std::shared_ptr<void> global;
    configure("flight:100,record:" + file);
    static auto* const pool = new device_pool;
    global = {take(*pool, 8), [](void* block) { pool->deallocate_sync(block, 8); }};
    std::exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), "^$");
  EXPECT_THAT(column(file, "Action"), ElementsAre("allocate", "free"));
}

TEST_F(recording, quick_exit_writes_everything) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file, {.flight_events = 100}};
    cycle(recorded, 1);
    std::quick_exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), "^$");
  EXPECT_EQ(column(file, "Action").size(), 2U);
}

TEST_F(recording, a_flight_recorder_begins_no_save_that_the_exit_could_cut_off) {
  const auto program = [&] {
    host_recorder recorded{numbered_blocks{}, file, {.flight_events = 2}};
    cycle(recorded, 1);
    detail::end_recordings();
    for (int step = 0; step < 10; ++step) cycle(recorded, 2);
    // The first save is due after two seconds.
    std::this_thread::sleep_for(std::chrono::milliseconds{2200});
    _exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), "^$");
  EXPECT_THAT(column(file, "Size"), ElementsAre("1", "1"));
}

TEST_F(recording, a_child_harms_its_parents_trace_neither_by_inheriting_nor_by_naming_it) {
  auto recorded = std::make_unique<host_recorder>(numbered_blocks{}, file);
  cycle(*recorded, 1);
  testing::internal::CaptureStderr();
  const pid_t child = fork();
  if (child == 0) {
    for (int step = 0; step < 50'000; ++step) cycle(*recorded, 2);
    recorded->flush();
    recorded.reset();
    host_recorder own{numbered_blocks{}, file};
    take(own, 3);
    std::quick_exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  const std::string childs = path("trace.pid" + std::to_string(child) + ".csv");
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(childs));
  cycle(*recorded, 4);
  recorded.reset();
  EXPECT_THAT(column(file, "Size"), ElementsAre("1", "1", "4", "4"));
  EXPECT_THAT(column(childs, "Thread"), ElementsAre(std::to_string(child)));
}

TEST_F(recording, a_full_disk_gives_one_warning_and_the_program_goes_on) {
  {
    host_recorder recorded{numbered_blocks{}, "/dev/full"};
    for (int step = 0; step < 50'000; ++step) cycle(recorded, 1);
    EXPECT_TRUE(fails(recorded));
  }
  EXPECT_EQ(reports.take_text(),
            "the recording to /dev/full has stopped: No space left on device\n");
}

TEST_F(recording, a_limit_on_file_size_raises_no_signal_and_leaves_whole_rows) {
  const auto program = [&] {
    const rlimit small{10'000, 10'000};
    setrlimit(RLIMIT_FSIZE, &small);
    set_error_handler({});
    host_recorder recorded{numbered_blocks{}, file};
    for (int step = 0; step < 50'000; ++step) cycle(recorded, 1);
    std::exit(0);
  };
  EXPECT_EXIT(program(), ExitedWithCode(0), "^millpond: [^\n]*File too large\n$");
  EXPECT_GT(column(file, "Size").size(), 150U);
  EXPECT_TRUE(text_of(file).ends_with(",,,,\n"));
}

TEST_F(recording, a_pipe_gets_rows_until_its_reader_leaves_and_then_raises_no_signal) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  host_recorder recorded{numbered_blocks{}, "/dev/fd/" + std::to_string(ends[1])};
  std::string start(std::string_view{header}.size(), ' ');
  EXPECT_GT(read(ends[0], start.data(), start.size()), 0);
  EXPECT_EQ(start, header);
  for (const int end : ends) close(end);
  cycle(recorded, 1);
  recorded.flush();
  EXPECT_THAT(reports.take_text(), HasSubstr("Broken pipe"));
}

TEST_F(recording, a_flight_recorder_gives_a_pipe_one_trace_however_often_memory_runs_out) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  {
    host_recorder recorded{
        numbered_blocks{}, "/dev/fd/" + std::to_string(ends[1]), {.flight_events = 3}};
    take(recorded, 900);
    for (const std::size_t later : {700U, 600U}) {
      void* const dropped = take(recorded, 800);
      take(recorded, later);
      for (int step = 0; step < 10; ++step) cycle(recorded, 1);
      EXPECT_TRUE(fails(recorded));
      recorded.deallocate(stream_ref{}, dropped, 800);
    }
  }
  close(ends[1]);
  std::string text(4096, ' ');
  text.resize(static_cast<std::size_t>(read(ends[0], text.data(), text.size())));
  close(ends[0]);
  std::ofstream{file} << text;
  EXPECT_EQ(text.rfind(header), 0U);
  EXPECT_THAT(column(file, "Size"), ElementsAre("900", "800", "700", "1", "1", "1073741824", "800",
                                                "800", "600", "1", "1", "1073741824"));
  EXPECT_THAT(command("report '" + file + "'"), StartsWith("code 0"));
}

}  // namespace
}  // namespace millpond::test
