package telemetry

import (
	"net/url"
	"strings"
	"testing"
)

func FuzzPairs(f *testing.F) {
	f.Add("a=b, c = d%20e", "x,y=z %")
	f.Add("Bearer abc,=,k=%zz", "")
	f.Fuzz(func(t *testing.T, before, value string) {
		v := &variables{environ: map[string]string{"V": before + ",last=" + url.PathEscape(value)}}
		if got, found := v.pairs("V")["last"]; !found || got != value {
			t.Errorf("%q came back as %q", value, got)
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
		if s.spanBatch.size < 1 || s.spanBatch.size > s.spanBatch.queue {
			t.Errorf("%q gives the batching %+v", number, s.spanBatch)
		}
		for _, to := range s.destinations() {
			again, err := url.Parse(to.url.String())
			if err != nil || again.Host != to.url.Host || again.Hostname() == "" || again.User != nil ||
				to.timeout <= 0 || (to.tls != nil) != (again.Scheme == "https") ||
				to.protocol == overHTTP && !strings.HasSuffix(again.Path, "/v1/"+to.signal.path()) {
				t.Errorf("%q gives %+v, %v", endpoint, to, err)
			}
		}
	})
}
