#include <array>
#include <thread>

#include <millpond/stream.hpp>

#include "record/fixture.hpp"

namespace millpond::test {
namespace {

TEST_F(recording, every_pool_of_the_process_goes_on_in_one_file) {
  configure("record:" + file + ",sites:cpp");
  for (const std::size_t bytes : {1000U, 2000U}) {
    device_pool pool;
    pool.deallocate_sync(pool.allocate_sync(bytes), bytes);
  }
  configure("");
  device_pool unrecorded;
  cycle(unrecorded, 3000);
  EXPECT_THAT(column(file, "Size"), ElementsAre("1000", "1000", "2000", "2000"));
  EXPECT_THAT(column(file, "Device"), testing::Each("0"));
  EXPECT_THAT(column(file, "Held"), testing::Each(testing::MatchesRegex("[1-9][0-9]+")));
  EXPECT_THAT(column(file, "Site").at(0), HasSubstr("testing::"));
}

TEST_F(recording, a_file_name_may_hold_any_character) {
  const std::pair<std::string, const char*> cases[] = {
      {"record: " + path("12:30 a=b.csv") + " ,limit:1GiB", "12:30 a=b.csv"},
      {"limit:1GiB, RECORD = \"" + path("a,\"\"b\"\" ") + "\" ,", "a,\"b\" "}};
  for (const auto& [text, name] : cases) {
    EXPECT_EQ(parse_pool_options(text, device_id{0}).limit, 1024 * mebibyte);
    EXPECT_FALSE(std::filesystem::exists(path(name)));
    configure(text);
    const device_pool pool;
    EXPECT_EQ(text_of(path(name)), header);
  }
}

TEST_F(recording, a_bad_setting_names_its_cause) {
  const std::pair<std::string, const char*> cases[] = {
      {"record", "\"record\": it needs a value"},
      {"record:\"a", "not closed"},
      {"record:\"a\"b", "after its closing quote"},
      {"record:a,b.csv", "\"b.csv\": it is none of"},
      {"flight:10", "needs record:FILE"},
      {"record:a,flight:-1", "no number of events"},
      {"sites:rust", "\"sites\""},
      {"record:" + path("missing/a"), "No such file"}};
  for (const auto& [text, cause] : cases) {
    configure(text);
    EXPECT_THAT([] { const device_pool pool; },
                ThrowsMessage<std::invalid_argument>(
                    testing::AllOf(StartsWith("MILLPOND_CONF: "), HasSubstr(cause))));
  }
}

// Failure case 36.
TEST_F(recording, replay_fails_at_the_recorded_failure_and_passes_with_more_room) {
  configure("limit:256MiB,record:" + file);
  {
    const std::array<stream, 3> streams;
    device_pool pool;
    std::vector<std::jthread> crew;
    while (crew.size() < 4) {
      crew.emplace_back([&, own = stream_ref{streams.at(crew.size() % streams.size())}] {
        for (std::size_t step = 0; step < 200; ++step) cycle(pool, (1 + step % 5) * 300'000, own);
      });
    }
    crew.clear();
    void* const kept = take(pool, 150 * mebibyte, streams[0]);
    EXPECT_THROW(take(pool, 150 * mebibyte, streams[1]), out_of_memory);
    pool.deallocate(streams[0], kept, 150 * mebibyte);
  }
  EXPECT_EQ(distinct(column(file, "Thread")), 5U);
  EXPECT_EQ(distinct(column(file, "Stream")), 3U);
  EXPECT_LT(distinct(column(file, "Pointer")), 400U);
  EXPECT_EQ(column(file, "Action").at(1601), "allocate failure");

  const std::string replay = "replay '" + file + "' --simulate 1GiB --limit ";
  EXPECT_THAT(command(replay + "256MiB"), testing::AllOf(StartsWith("code 1"), HasSubstr("1603")));
  EXPECT_THAT(command(replay + "512MiB"),
              testing::AllOf(StartsWith("code 0"), Not(HasSubstr("warning"))));
  std::filesystem::resize_file(file, text_of(file).rfind(",free,") + 3);
  EXPECT_THAT(command(replay + "512MiB"), HasSubstr("line 1604"));
}

}  // namespace
}  // namespace millpond::test
