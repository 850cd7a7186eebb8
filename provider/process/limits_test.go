package process

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vkubelet/vkubelet/provider/supervisor/meter"
)

func TestPollerRestsWhileThereIsNoNeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var checks atomic.Int32
		var needed atomic.Bool
		p := newPoller()
		go p.poll(t.Context(), time.Second, func() bool { checks.Add(1); return needed.Load() })
		after := func(d time.Duration, want int32) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if got := checks.Load(); got != want {
				t.Fatalf("%d checks, want %d", got, want)
			}
		}
		after(time.Hour, 1)
		needed.Store(true)
		p.wake()
		after(10*time.Second, 11)
		needed.Store(false)
		after(time.Hour, 12)
	})
}

func TestOnlyAPodThatIsCostlyToMeasureIsMeasuredLessOften(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, costly, cheap := measureThrottle{}, 0, 0
		for range 20 {
			r.prune()
			r.ifDue("costly", func() { costly++; time.Sleep(time.Second) })
			r.ifDue("cheap", func() { cheap++; time.Sleep(time.Millisecond) })
			time.Sleep(meter.MemoryPeriod)
		}
		if costly != 2 || cheap != 20 {
			t.Errorf("the costly pod was measured %d times, and the cheap one %d", costly, cheap)
		}
	})
}
