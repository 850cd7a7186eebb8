package telemetry

import (
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// FuzzHeaderValues checks that the value of a header that is accepted is known, and so can be hidden.
func FuzzHeaderValues(f *testing.F) {
	f.Add("a=b, c = d%20e", "x,y=z %")
	f.Add("Bearer abc,=,k=%zz", "")
	f.Fuzz(func(t *testing.T, before, value string) {
		s, err := readSettings(environOf("_ENDPOINT=http://c", "_HEADERS="+before+",last="+url.PathEscape(value)))
		if err == nil && !slices.Contains(s.logs.headerValues, strings.TrimSpace(value)) {
			t.Errorf("%q is not among %q", value, s.logs.headerValues)
		}
	})
}

// FuzzSettings reads settings, and sends nothing.
func FuzzSettings(f *testing.F) {
	f.Add("http://127.0.0.1:4318/base/", "http/protobuf", "100")
	f.Add("localhost:4317", "GRPC", "0")
	f.Add("https://u:p@[::1]:99999?x", "json", "1e3")
	f.Fuzz(func(t *testing.T, endpoint, over, number string) {
		s, err := readSettings(map[string]string{
			otlpPrefix + "ENDPOINT": endpoint, otlpPrefix + "PROTOCOL": over, otlpPrefix + "TIMEOUT": number, "OTEL_BSP_MAX_QUEUE_SIZE": number,
		})
		if err != nil {
			for line := range strings.Lines(err.Error()) {
				if !strings.HasPrefix(line, "OTEL_") {
					t.Errorf("a mistake names no variable: %q", line)
				}
			}
			return
		}
		if size, set := s.forSDK["OTEL_BSP_MAX_QUEUE_SIZE"]; set {
			if n, err := strconv.Atoi(size); err != nil || n < 1 {
				t.Errorf("the SDK is given a queue of %q", size)
			}
		}
		for _, to := range s.destinations() {
			again, err := url.Parse(to.url.String())
			if err != nil || again.Host != to.url.Host || again.Hostname() == "" || again.User != nil ||
				(to.tls != nil) != (again.Scheme == "https") ||
				to.protocol == overHTTP && !strings.HasSuffix(again.Path, "/v1/"+to.signal.path()) {
				t.Errorf("%q gives %+v, %v", endpoint, to, err)
			}
		}
	})
}
