package supervisor

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestStuckWorkGivesUpItsPlaceOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newBurstLimiter(1)
		enterAfter := func(want time.Duration) func() {
			t.Helper()
			began := time.Now()
			leave, err := g.acquire(t.Context())
			if waited := time.Since(began); err != nil || waited != want {
				t.Fatalf("entered after %s with the error %v, want after %s", waited, err, want)
			}
			return leave
		}
		stuck := enterAfter(0)
		second := enterAfter(slotTimeout)
		stuck()
		ctx, cancel := context.WithTimeout(t.Context(), slotTimeout/2)
		defer cancel()
		if _, err := g.acquire(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("entering a full gate gave %v", err)
		}
		second()
		enterAfter(0)()
	})
}
