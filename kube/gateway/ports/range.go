package ports

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Range is the ports from First to Last, both included.
type Range struct{ First, Last int32 }

// Contains reports whether the port is one of them.
func (r Range) Contains(port int32) bool { return r.First <= port && port <= r.Last }

// Overlaps reports whether the two have a port in common.
func (r Range) Overlaps(other Range) bool { return r.First <= other.Last && other.First <= r.Last }

func (r Range) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

// UnmarshalText reads FIRST-LAST, or one port.
func (r *Range) UnmarshalText(text []byte) error {
	from, to, several := strings.Cut(string(text), "-")
	if !several {
		to = from
	}
	first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	switch {
	case firstErr != nil || lastErr != nil || first == 0:
		return errors.New("it is not a range of ports")
	case last < first:
		return errors.New("it ends before it starts")
	}
	*r = Range{int32(first), int32(last)}
	return nil
}

// formatLedger writes ports as ranges, joined by commas. It sorts them in place.
func formatLedger(ports []int32) string {
	slices.Sort(ports)
	var ranges []string
	for len(ports) > 0 {
		run := Range{ports[0], ports[0]}
		for len(ports) > 0 && ports[0] <= run.Last+1 {
			run.Last, ports = ports[0], ports[1:]
		}
		ranges = append(ranges, run.String())
	}
	return strings.Join(ranges, ",")
}
