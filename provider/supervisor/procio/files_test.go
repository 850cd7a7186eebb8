package procio

import (
	"testing"
	"testing/synctest"
	"time"
)

// A keeper kills a launch whose lock it has timed out on, so that answer must not be an old one.
func TestPollForChecksAgainAfterAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		PollFor(time.Second, func() bool {
			calls++
			time.Sleep(time.Minute)
			return false
		})
		if calls != 2 {
			t.Errorf("checked %d times, want once before the timeout and once after", calls)
		}
	})
}
