package batch

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

// TimeLimit is a job's, in whole minutes. It is written as a duration, such as 90m or 2d, or in
// any form that sbatch takes, such as 90, 1:30:00 or 2-0.
type TimeLimit time.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *TimeLimit) UnmarshalText(text []byte) error {
	value := strings.ToLower(strings.TrimSpace(string(text)))
	limit, ok := parseSlurmTime(value)
	if !ok {
		limit, ok = parseDuration(value)
	}
	switch {
	case !ok:
		return errors.New("not a time limit such as 90m, 2h, 2:00:00 or 1-0")
	case limit <= 0:
		return errors.New("a time limit must be more than zero")
	case limit > 365*day:
		return errors.New("a time limit can be a year at most")
	}
	*l = TimeLimit(RoundUp(limit))
	return nil
}

func (l TimeLimit) String() string {
	hours, minutes := time.Duration(l)/time.Hour, time.Duration(l)%time.Hour/time.Minute
	switch {
	case hours == 0:
		return fmt.Sprintf("%dm", minutes)
	case minutes == 0:
		return fmt.Sprintf("%dh", hours)
	}
	return fmt.Sprintf("%dh%dm", hours, minutes)
}

// RoundUp returns the limit that Slurm makes of a duration, as it counts in minutes.
func RoundUp(limit time.Duration) time.Duration {
	return (limit + time.Minute - 1).Truncate(time.Minute)
}

func minutes(limit time.Duration) string {
	return strconv.FormatInt(int64(RoundUp(limit)/time.Minute), 10)
}

// parseSlurmTime reads minutes, minutes:seconds, hours:minutes:seconds and days-hours[:minutes[:seconds]].
func parseSlurmTime(text string) (time.Duration, bool) {
	days, clock, hasDays := strings.Cut(text, "-")
	if !hasDays {
		clock = text
	}
	parts := strings.Split(clock, ":")
	units := []time.Duration{time.Hour, time.Minute, time.Second}
	switch {
	case len(parts) > len(units):
		return 0, false
	case hasDays:
		parts = append([]string{days}, parts...)
		units = append([]time.Duration{day}, units...)
	case len(parts) < len(units):
		units = units[1:]
	}
	var total time.Duration
	for i, part := range parts {
		count, err := strconv.ParseUint(part, 10, 32)
		// The bound keeps the sum from overflowing.
		if err != nil || count > uint64(50*365*day/units[i]) {
			return 0, false
		}
		total += time.Duration(count) * units[i]
	}
	return total, true
}

// parseDuration reads one of Go's, which may begin with days and have spaces after its units or before them.
func parseDuration(text string) (time.Duration, bool) {
	text = regexp.MustCompile(`\s*([a-z]+)\s*`).ReplaceAllString(text, "$1")
	match := regexp.MustCompile(`^(?:(\d{1,4})d)?([\d.][\d.hms]*)?$`).FindStringSubmatch(text)
	if match == nil || text == "" {
		return 0, false
	}
	days, _ := strconv.Atoi(match[1])
	rest, err := time.ParseDuration(cmp.Or(match[2], "0"))
	return time.Duration(days)*day + rest, err == nil
}
