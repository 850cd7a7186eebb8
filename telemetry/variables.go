package telemetry

import (
	"context"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// variables has the OTEL_* variables that are set, by name. None is empty.
type variables map[string]string

// otelVariables picks the OTEL_* variables and tidies them. The exporters differ in whether they
// allow upper case, a list that ends in a comma, or the white space that env files leave.
func otelVariables(environ map[string]string) variables {
	vars := variables{}
	for name, value := range environ {
		switch value = strings.TrimSpace(value); {
		case strings.HasSuffix(name, "_COMPRESSION"):
			value = strings.ToLower(value)
		case strings.HasSuffix(name, "_HEADERS"), strings.HasSuffix(name, "_ATTRIBUTES"):
			entries := slices.DeleteFunc(strings.Split(value, ","), func(entry string) bool { return strings.TrimSpace(entry) == "" })
			value = strings.Join(entries, ",")
		}
		if strings.HasPrefix(name, "OTEL_") && value != "" {
			vars[name] = value
		}
	}
	return vars
}

// nameFor returns the signal's own variable if that is set, and else the general one.
func (v variables) nameFor(s signal, option string) string {
	if own := otlpPrefix + string(s) + "_" + option; v[own] != "" {
		return own
	}
	return otlpPrefix + option
}

// forSDK leaves out the variables that a destination passes to its exporter as options.
func (v variables) forSDK() variables {
	connectionVariable := regexp.MustCompile(`^` + otlpPrefix + `\w*(ENDPOINT|INSECURE|CERTIFICATE|CLIENT_KEY)$`)
	rest := maps.Clone(v)
	maps.DeleteFunc(rest, func(name, _ string) bool { return connectionVariable.MatchString(name) })
	return rest
}

// showToSDK makes these the process's only OTEL_* variables, until restore is called. The SDK reads
// nothing but the process's environment, while doctor also checks a service's env file.
// It silences the SDK too, whose complaints quote the values, headers included.
func (v variables) showToSDK() (restore func()) {
	otel.SetLogger(logr.Discard())
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(error) {}))
	before := v.replaceEnvironment()
	return func() { before.replaceEnvironment() }
}

// replaceEnvironment ignores errors, which only a NUL byte can cause.
func (v variables) replaceEnvironment() (before variables) {
	before = variables{}
	for _, entry := range os.Environ() {
		if name, value, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
			before[name] = value
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range v {
		_ = os.Setenv(name, value)
	}
	return before
}

// sdkAccepts reports whether the SDK reads the variables without a complaint. A complaint
// seldom names its variable, so callers ask about one at a time.
func sdkAccepts(v variables) bool {
	defer otelVariables(v).showToSDK()()
	accepted := true
	const warnings = 1 // the verbosity of the SDK's warnings
	otel.SetLogger(funcr.New(func(_, _ string) { accepted = false }, funcr.Options{Verbosity: warnings}))
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(error) { accepted = false }))

	// Neither of these connects or starts a goroutine, so they need no shutdown.
	sdktrace.NewTracerProvider(sdktrace.WithResource(resource.Empty()))
	_, err := otlpmetrichttp.New(context.Background())
	return accepted && err == nil
}
