package httpapi

import (
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"testing"
	"time"
)

func FuzzQuery(f *testing.F) {
	for _, seed := range []string{
		"follow=true&tailLines=0&limitBytes=1&stream=Stderr", "sinceSeconds=9223372036854775807", "sinceTime=2026-01-02T15:04:05%2B01:00",
		"tailLines=-1", "a=%zz", "input=1&error=1&tty=1", "sinceSeconds=1&sinceTime=",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		request := &http.Request{URL: &url.URL{RawQuery: raw}}
		given := request.URL.Query()
		accepted := func(err error) bool {
			if refused, ok := errors.AsType[*refusal](err); err != nil && (!ok || refused.status != http.StatusBadRequest) {
				t.Errorf("%q: got %v, want a 400", raw, err)
			}
			return err == nil
		}
		isSet := func(name string) bool { set, _ := strconv.ParseBool(given.Get(name)); return set }
		number := func(name string) int64 { n, _ := strconv.ParseInt(given.Get(name), 10, 64); return n }

		if got, err := logOptions(parseQuery(request)); accepted(err) {
			if got.Follow != isSet("follow") || got.Previous != isSet("previous") || got.Timestamps != isSet("timestamps") ||
				got.LimitBytes != number("limitBytes") || given.Has("limitBytes") && got.LimitBytes < 1 ||
				(got.TailLines != nil) != given.Has("tailLines") || got.TailLines != nil && (*got.TailLines < 0 || *got.TailLines != number("tailLines")) ||
				given.Has("sinceSeconds") && (given.Has("sinceTime") || got.Since.IsZero() || !got.Since.Before(time.Now())) {
				t.Errorf("%q gives %+v", raw, got)
			}
		}
		if got, err := streamOptions(parseQuery(request)); accepted(err) {
			if got.Stdin != isSet("input") || got.Stdout != isSet("output") || got.TTY != isSet("tty") ||
				got.Stderr != (isSet("error") && !got.TTY) || !got.Stdin && !got.Stdout && !got.Stderr {
				t.Errorf("%q gives %+v", raw, got)
			}
		}
	})
}
