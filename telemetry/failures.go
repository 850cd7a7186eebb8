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
	// maxFailureLength cuts off a collector's answer, which an error quotes.
	maxFailureLength = 500
	// minSecretLength keeps a header such as "tenant=1" from blanking every digit.
	minSecretLength = 4
)

// failureLog is the SDK's error handler. It logs a failed export at most once in failureInterval.
type failureLog struct {
	log       *slog.Logger
	sometimes rate.Sometimes
	// hide takes out the headers' values, which a collector may echo.
	hide *strings.Replacer
}

func newFailureLog(log *slog.Logger, s settings) *failureLog {
	var secrets []string
	for _, to := range s.destinations() {
		for _, value := range to.headerValues {
			secrets = append(secrets, value)
			// A collector may quote a token without its scheme.
			secrets = append(secrets, strings.Fields(value)...)
		}
	}
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) >= minSecretLength {
			pairs = append(pairs, secret, "[hidden]")
		}
	}
	return &failureLog{log: log, sometimes: rate.Sometimes{Interval: failureInterval}, hide: strings.NewReplacer(pairs...)}
}

func (f *failureLog) Handle(err error) {
	// Shutdown cancels the export in flight, and logs its own warning.
	if errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled {
		return
	}
	f.sometimes.Do(func() {
		text := f.hide.Replace(err.Error())
		f.log.Warn("cannot export telemetry; dropping it until the collector takes it again",
			"error", text[:min(len(text), maxFailureLength)], "quietFor", failureInterval.String())
	})
}
