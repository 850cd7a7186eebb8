package telemetry

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// environOf takes NAME=value entries, where a leading "_" stands for OTEL_EXPORTER_OTLP_.
func environOf(entries ...string) map[string]string {
	environ := map[string]string{}
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		if option, short := strings.CutPrefix(name, "_"); short {
			name = otlpPrefix + option
		}
		environ[name] = value
	}
	return environ
}

func TestDestinations(t *testing.T) {
	for name, test := range map[string]struct{ environ, want []string }{
		"nothing set":      {},
		"no endpoint":      {environ: []string{"_PROTOCOL=grpc", "_HEADERS=a=b", "_ENDPOINT= \r", "OTEL_SERVICE_NAME=x"}},
		"disabled":         {environ: []string{"_ENDPOINT=http://c", "OTEL_SDK_DISABLED=TRUE\r"}},
		"an exporter only": {[]string{"OTEL_LOGS_EXPORTER= OTLP"}, []string{"http/protobuf http://localhost:4318/v1/logs []"}},
		"a base with a path": {
			[]string{"_ENDPOINT= HTTPS://c/otlp/\r", "OTEL_METRICS_EXPORTER=none", "_TIMEOUT=500 ", "_HEADERS=a = b%2Cc=, d=e+f,\r"},
			[]string{"http/protobuf https://c/otlp/v1/traces [b,c= e+f] tls", "http/protobuf https://c/otlp/v1/logs [b,c= e+f] tls"},
		},
		"a signal's own settings win": {
			[]string{"_ENDPOINT=http://c", "_PROTOCOL=GRPC", "_HEADERS=a=b", "_LOGS_PROTOCOL=http/protobuf", "_LOGS_ENDPOINT=http://l:1", "_LOGS_HEADERS=c=d", "_METRICS_TIMEOUT=1"},
			[]string{"grpc http://c:80 [b]", "grpc http://c:80 [b]", "http/protobuf http://l:1/ [d]"},
		},
		"gRPC with no scheme": {
			[]string{"_PROTOCOL=grpc", "_TRACES_ENDPOINT=c:4317", "_LOGS_ENDPOINT=[::1]:4317", "_LOGS_INSECURE=True"},
			[]string{"grpc https://c:4317 [] tls", "grpc http://[::1]:4317 []"},
		},
	} {
		s, err := readSettings(environOf(test.environ...))
		var got []string
		for _, to := range s.destinations() {
			got = append(got, fmt.Sprintf("%s %s %v%s", to.protocol, to.url, to.headerValues, map[bool]string{true: " tls"}[to.tls != nil]))
		}
		if diff := cmp.Diff(test.want, got); diff != "" || err != nil {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestAMistakeIsNamedOnceAndQuotesNoCredential(t *testing.T) {
	for _, entries := range [][]string{
		{"OTEL_SDK_DISABLED=yes"}, {"OTEL_TRACES_EXPORTER=otlp,console"}, {"OTEL_METRICS_EXPORTER=prometheus"},
		{"_PROTOCOL=http/json"}, {"_COMPRESSION=zstd"}, {"_TIMEOUT=5s"}, {"_LOGS_TIMEOUT=-1"},
		{"_ENDPOINT=c:4318"}, {"_ENDPOINT=ftp://c"}, {"_ENDPOINT=http://c:99999"}, {"_ENDPOINT=http://me:hunter2@c"}, {"_ENDPOINT=http://c?key=hunter2"},
		{"_TRACES_ENDPOINT=http://c/v1/traces", "_PROTOCOL=grpc"},
		{"_HEADERS=Authorization: hunter2"}, {"_HEADERS=Basic hunter2=="}, {"_HEADERS=a=hunter2%"}, {"_HEADERS=a=hunter2%0Ab"}, {"_HEADERS=a=hunter2é", "_PROTOCOL=grpc"},
		{"_CERTIFICATE=settings_test.go"}, {"_CERTIFICATE=absent"}, {"_CLIENT_KEY=alone"}, {"_CLIENT_KEY=absent", "_CLIENT_CERTIFICATE=absent"},
		{"_CLIENT_KEY=-----BEGIN PRIVATE KEY-----hunter2", "_CLIENT_CERTIFICATE=absent"},
		{"OTEL_TRACES_SAMPLER=xray"}, {"OTEL_TRACES_SAMPLER_ARG=NaN", "OTEL_TRACES_SAMPLER=traceidratio"}, {"OTEL_TRACES_SAMPLER_ARG=2", "OTEL_TRACES_SAMPLER=traceidratio"},
		{"OTEL_RESOURCE_ATTRIBUTES=site"}, {"OTEL_BSP_MAX_QUEUE_SIZE=0"}, {"OTEL_METRIC_EXPORT_INTERVAL=1m"},
		{"OTEL_RESOURCE_ATTRIBUTES=key=hunter2%"}, {"_TRACES_HEADERS=hunter2"}, {"_METRICS_TEMPORALITY_PREFERENCE=often"}, {"OTEL_BLRP_SCHEDULE_DELAY=-1"},
	} {
		err := Check(environOf(append([]string{"_ENDPOINT=http://c"}, entries...)...))
		for name := range environOf(entries[0]) {
			if text := fmt.Sprint(err); strings.Count(text, name+":") != 1 || strings.Contains(text, "hunter2") {
				t.Errorf("%q: got %v", entries, err)
			}
		}
	}
}

func TestCheckReadsItsArgumentAndLeavesTheEnvironment(t *testing.T) {
	t.Setenv("OTEL_TRACES_SAMPLER", "xray")
	before := slices.Sorted(slices.Values(os.Environ()))
	if err := Check(environOf("OTEL_RESOURCE_ATTRIBUTES=site=north,")); err != nil {
		t.Error(err)
	}
	if !slices.Equal(before, slices.Sorted(slices.Values(os.Environ()))) {
		t.Error("the environment has changed")
	}
}

func TestSamplers(t *testing.T) {
	for name, want := range map[string]bool{
		"": true, "always_on": true, "Always_Off": false, "traceidratio": false,
		"parentbased_always_on": true, "parentbased_always_off": false, "parentbased_traceidratio": false,
	} {
		s, err := readSettings(environOf("OTEL_TRACES_SAMPLER="+name, "OTEL_TRACES_SAMPLER_ARG=0\r"))
		restore := s.forSDK.showToSDK()
		_, span := sdktrace.NewTracerProvider().Tracer(scope).Start(t.Context(), "step")
		restore()
		if got := span.SpanContext().IsSampled(); err != nil || got != want {
			t.Errorf("%q: sampled is %t, with the error %v", name, got, err)
		}
	}
}
