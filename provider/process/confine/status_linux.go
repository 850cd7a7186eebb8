package confine

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// status is the text of a thread's status file. It is empty if the thread has gone.
type status string

func statusOf(thread int) status {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	return status(text)
}

func (s status) field(name string) string {
	_, rest, _ := strings.Cut(string(s), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}

// signals joins the named sets. Signal 1 is the lowest bit.
func (s status) signals(names ...string) (all uint64) {
	for _, name := range names {
		set, _ := strconv.ParseUint(s.field(name), 16, 64)
		all |= set
	}
	return all
}
