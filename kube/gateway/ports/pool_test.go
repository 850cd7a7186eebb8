package ports

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestNoPortIsReusedWithinItsQuarantine(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			errLost := errors.New("no answer")
			var stored string
			opts := Options{Range: Range{1000, 1000 + random.Int32N(200)}, Save: func(_ context.Context, ledger string) error {
				// A write may be lost, or only its answer.
				luck := random.IntN(10)
				if luck != 0 {
					stored = ledger
				}
				if luck <= 1 {
					return errLost
				}
				return nil
			}}
			pool, held, freedAt, reused := New(opts), map[int32]bool{}, map[int32]time.Time{}, 0
			free := func(port int32) {
				delete(held, port)
				freedAt[port] = time.Now()
			}
			for range 2000 {
				inOrder := slices.Sorted(maps.Keys(held))
				switch step := random.IntN(100); {
				case step < 45:
					port, err := pool.Take(t.Context())
					if errors.Is(err, ErrExhausted) && pool.Free() == 0 || errors.Is(err, errLost) {
						continue
					}
					if err != nil || held[port] || !opts.Range.Contains(port) || time.Since(freedAt[port]) < Quarantine {
						t.Fatalf("seed %d: got port %d (held: %v, freed %s ago): %v", seed, port, held[port], time.Since(freedAt[port]), err)
					}
					if !freedAt[port].IsZero() {
						reused++
					}
					held[port] = true
				case step < 80 && len(held) > 0:
					port := inOrder[random.IntN(len(held))]
					pool.Release(port)
					free(port)
				case step < 92:
					time.Sleep(time.Duration(random.Int64N(int64(Quarantine / 2))))
				case step < 97:
					_ = pool.Sync(t.Context())
				default: // a crash, during which some users leave
					pool = New(opts)
					if err := pool.Restore(stored); err != nil {
						t.Fatal(err)
					}
					for _, port := range inOrder {
						if random.IntN(3) == 0 {
							free(port)
						} else if !pool.Claim(port) {
							t.Fatalf("seed %d: cannot claim port %d", seed, port)
						}
					}
				}
			}
			if reused == 0 {
				t.Errorf("seed %d: no port ever left its quarantine", seed)
			}
		})
	}
}

func TestLedgerIsWrittenInBlocksAndShrinksAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var writes []string
		pool := New(Options{
			Range: Range{11000, 19999}, Avoid: func(port int32) bool { return port == 11002 },
			Save: func(_ context.Context, ledger string) error {
				writes = append(writes, ledger)
				return nil
			},
		})
		if err := pool.Restore("80,90-,11001"); err == nil {
			t.Error("the damage went unreported")
		}
		if !pool.Claim(19999) || pool.Claim(19999) || pool.Claim(20000) {
			t.Error("Claim must give a port of the range once")
		}
		for range maxBlock {
			port, err := pool.Take(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			pool.Release(port)
		}
		for range 2 {
			if err := pool.Sync(t.Context()); err != nil {
				t.Fatal(err)
			}
			time.Sleep(Quarantine)
		}
		if want := []string{"80,11000-11001,11003-11065,19999", "19999"}; !slices.Equal(writes, want) {
			t.Errorf("wrote %q, want %q", writes, want)
		}
	})
}

func TestRangeText(t *testing.T) {
	for text, want := range map[string]Range{
		"1-65535": {1, 65535}, "80": {80, 80}, "10 - 20": {10, 20},
		"": {}, "0-5": {}, "20-10": {}, "1-65536": {}, "-5": {}, "1-2-3": {}, "a-b": {},
	} {
		var got Range
		if err := got.UnmarshalText([]byte(text)); got != want || (err != nil) != (want == Range{}) {
			t.Errorf("%q gives %v (%v), want %v", text, got, err, want)
		}
	}
}
