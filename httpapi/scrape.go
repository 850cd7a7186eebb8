package httpapi

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/singleflight"
)

// scrapeTimeout bounds a request for figures, the client's reading of them included.
const scrapeTimeout = time.Minute

// scraped frees the page of a client that has stopped reading it.
func scraped(h handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(scrapeTimeout)) // The server's connections all support it.
		return h(w, r)
	}
}

// sharedMeasurement gives the scrapes that overlap one result, which they must not modify.
// A provider that hangs so holds a single goroutine.
type sharedMeasurement[T any] struct {
	// stopping is the context of measure, which outlasts the scrape that began it as others may be waiting.
	stopping context.Context
	timeout  time.Duration
	measure  func(context.Context) (T, error)
	flights  singleflight.Group
}

// await returns within the timeout.
func (m *sharedMeasurement[T]) await(ctx context.Context) (none T, err error) {
	shared := m.flights.DoChan("", func() (result any, err error) {
		// The server would have caught a provider's panic, but not on this goroutine.
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("the provider panicked: %v", cause)
			}
		}()
		ctx, cancel := context.WithTimeout(m.stopping, m.timeout)
		defer cancel()
		return m.measure(ctx)
	})
	select {
	case result := <-shared:
		if result.Err != nil {
			return none, result.Err
		}
		return result.Val.(T), nil
	case <-time.After(m.timeout):
		return none, fmt.Errorf("no figures within %s", m.timeout)
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
