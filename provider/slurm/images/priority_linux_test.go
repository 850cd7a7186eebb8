package images

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyTheWorkHasALowPriority(t *testing.T) {
	nice := func(thread int) int {
		priority, _ := unix.Getpriority(unix.PRIO_PROCESS, thread)
		return 20 - priority
	}
	before := nice(unix.Getpid())
	for range 20 {
		got := make(chan int)
		goAtLowPriority(func() { got <- nice(unix.Gettid()) })
		if work, main := <-got, nice(unix.Getpid()); work < niceness || main != before {
			t.Fatalf("the work's niceness is %d, and the main thread's went from %d to %d", work, before, main)
		}
	}
}
