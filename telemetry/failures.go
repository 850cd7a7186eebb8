package telemetry

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	failureInterval = 5 * time.Minute
	// longestFailure cuts off a collector's answer, which an error quotes.
	longestFailure = 500
	// shortestSecret keeps a header such as "tenant=1" from blanking every digit.
	shortestSecret = 4
)

// failureLog tells of failed exports, now and then.
type failureLog struct {
	log       *slog.Logger
	sometimes rate.Sometimes
	// hide takes out the headers' values, which a collector may echo.
	hide *strings.Replacer
}

func newFailureLog(log *slog.Logger, s settings) *failureLog {
	var secrets []string
	for _, to := range s.destinations() {
		for _, value := range to.headers {
			secrets = append(append(secrets, value), strings.Fields(value)...)
		}
	}
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) >= shortestSecret {
			pairs = append(pairs, secret, "[hidden]")
		}
	}
	return &failureLog{log: log, sometimes: rate.Sometimes{Interval: failureInterval}, hide: strings.NewReplacer(pairs...)}
}

func (f *failureLog) Handle(err error) {
	// Shutdown cancels the export in flight, and speaks for itself.
	if errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled {
		return
	}
	f.sometimes.Do(func() {
		text := f.hide.Replace(err.Error())
		f.log.Warn("cannot export telemetry; dropping it until the collector takes it again",
			"err", text[:min(len(text), longestFailure)], "quietFor", failureInterval.String())
	})
}
