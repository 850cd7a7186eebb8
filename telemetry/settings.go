package telemetry

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	otlpPrefix = "OTEL_EXPORTER_OTLP_"
	maxCount   = 1_000_000
	maxMillis  = 24 * 60 * 60 * 1000

	wantList   = "a list of key=value, with commas between the entries and percent-encoded values"
	wantCount  = "a whole number"
	wantMillis = "a whole number of milliseconds"
)

// settings is what the agent itself reads from the OTEL_* variables.
type settings struct {
	// A signal that is not exported has no destination.
	traces, metrics, logs *destination
	// forSDK has the variables that the SDK and the exporters read.
	forSDK variables
}

func readSettings(environ map[string]string) (settings, error) {
	r := &settingsReader{vars: otelVariables(environ)}
	if r.isTrue("OTEL_SDK_DISABLED") {
		return settings{}, nil
	}
	s := settings{traces: r.destination(traces), metrics: r.destination(metrics), logs: r.destination(logs), forSDK: r.vars.forSDK()}

	r.checkWithSDK("OTEL_RESOURCE_ATTRIBUTES", wantList)
	r.checkWithSDK(otlpPrefix+"METRICS_TEMPORALITY_PREFERENCE", "cumulative, delta or lowmemory")
	const sampler, ratio = "OTEL_TRACES_SAMPLER", "OTEL_TRACES_SAMPLER_ARG"
	if !sdkAccepts(variables{sampler: r.vars[sampler]}) {
		r.refuse(sampler, "%q is not always_on, always_off, traceidratio, or one of them after parentbased_", r.vars[sampler])
	} else if !sdkAccepts(variables{sampler: r.vars[sampler], ratio: r.vars[ratio]}) || strings.EqualFold(r.vars[ratio], "NaN") {
		r.refuse(ratio, "%q is not a number from 0 to 1", r.vars[ratio])
	}
	// The SDK takes any number for these: with a queue of 0 it drops spans, and with one of -1 it panics.
	for _, batcher := range []string{"OTEL_BLRP_", "OTEL_BSP_"} {
		r.checkNumber(batcher+"MAX_QUEUE_SIZE", maxCount, wantCount)
		r.checkNumber(batcher+"MAX_EXPORT_BATCH_SIZE", maxCount, wantCount)
		r.checkNumber(batcher+"SCHEDULE_DELAY", maxMillis, wantMillis)
		r.checkNumber(batcher+"EXPORT_TIMEOUT", maxMillis, wantMillis)
	}
	r.checkNumber("OTEL_METRIC_EXPORT_INTERVAL", maxMillis, wantMillis)
	r.checkNumber("OTEL_METRIC_EXPORT_TIMEOUT", maxMillis, wantMillis)
	return s, errors.Join(r.errs...)
}

func (s settings) destinations() []*destination {
	return slices.DeleteFunc([]*destination{s.traces, s.metrics, s.logs}, func(to *destination) bool { return to == nil })
}

// Check returns the mistakes in the OTEL_* variables. It replaces OpenTelemetry's
// global logger and error handler, so do not call it after Setup.
func Check(environ map[string]string) error {
	_, err := readSettings(environ)
	return err
}

// KeyFiles returns the absolute paths of the exporters' private keys.
func KeyFiles(environ map[string]string) []string {
	vars := otelVariables(environ)
	var files []string
	for _, s := range []signal{traces, metrics, logs} {
		if name := vars[vars.nameFor(s, "CLIENT_KEY")]; name != "" {
			path, _ := filepath.Abs(name)
			files = append(files, path)
		}
	}
	return files
}

// settingsReader gathers the mistakes in the variables.
type settingsReader struct {
	vars variables
	errs []error
}

func (r *settingsReader) refuse(name, format string, args ...any) {
	err := fmt.Errorf("%s: %s", name, fmt.Sprintf(format, args...))
	// A general variable is read once for each signal.
	if !slices.ContainsFunc(r.errs, func(known error) bool { return known.Error() == err.Error() }) {
		r.errs = append(r.errs, err)
	}
}

// choice returns one of allowed, or "" if the variable is unset or wrong.
func (r *settingsReader) choice(name string, allowed ...string) string {
	value := strings.ToLower(r.vars[name])
	if value != "" && !slices.Contains(allowed, value) {
		r.refuse(name, "%q is not supported; use one of %s", r.vars[name], strings.Join(allowed, ", "))
		return ""
	}
	return value
}

func (r *settingsReader) isTrue(name string) bool { return r.choice(name, "true", "false") == "true" }

func (r *settingsReader) checkNumber(name string, most int, want string) {
	if n, err := strconv.Atoi(r.vars[name]); r.vars[name] != "" && (err != nil || n < 1 || n > most) {
		r.refuse(name, "%q is not %s from 1 to %d", r.vars[name], want, most)
	}
}

// checkWithSDK does not quote the value, which may hold a credential.
func (r *settingsReader) checkWithSDK(name, want string) {
	if !sdkAccepts(variables{name: r.vars[name]}) {
		r.refuse(name, "must be %s", want)
	}
}
