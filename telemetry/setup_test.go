package telemetry

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel"
	"go.uber.org/goleak"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
)

func TestNothingRunsWithoutAnEndpoint(t *testing.T) {
	before := goleak.IgnoreCurrent()
	tel, err := Setup(t.Context(), Options{Stderr: io.Discard, Provider: "mock", Version: "v1"})
	if err != nil {
		t.Fatal(err)
	}
	defer tel.Shutdown()
	goleak.VerifyNone(t, before)

	utilruntime.HandleError(errors.New("lost"))
	page := httptest.NewRecorder()
	tel.Metrics.ServeHTTP(page, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil))
	for _, want := range []string{"vkubelet_unhandled_errors_total 1", `vkubelet_api_errors_total{code="401"} 0`, `vkubelet_build_info{provider="mock",version="v1"} 1`} {
		if !strings.Contains(page.Body.String(), "\n"+want+"\n") {
			t.Errorf("no %s in:\n%s", want, page.Body)
		}
	}
}

func TestExportWithMutualTLS(t *testing.T) {
	var mu sync.Mutex
	bodies, headers := map[string]string{}, map[string]string{}
	collector := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		mu.Lock()
		defer mu.Unlock()
		bodies[r.URL.Path] += string(body)
		encoding := r.Header.Get("Content-Encoding") + r.Header.Get("Grpc-Encoding")
		headers[r.URL.Path] = r.Header.Get("Key") + " " + encoding
	}))
	collector.EnableHTTP2, collector.TLS = true, &tls.Config{ClientAuth: tls.RequireAnyClientCert, NextProtos: []string{"h2", "http/1.1"}}
	collector.StartTLS()
	defer collector.Close()
	key, err := x509.MarshalPKCS8PrivateKey(collector.TLS.Certificates[0].PrivateKey)
	pair := filepath.Join(t.TempDir(), "pair.pem")
	blocks := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: collector.Certificate().Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := errors.Join(err, os.WriteFile(pair, blocks, 0o600)); err != nil {
		t.Fatal(err)
	}

	tel, err := Setup(t.Context(), Options{Stderr: io.Discard, Environ: environOf(
		"_ENDPOINT="+collector.URL, "_TRACES_PROTOCOL=grpc", "_CERTIFICATE="+pair+"\r", "_CLIENT_CERTIFICATE="+pair, "_CLIENT_KEY="+pair,
		"_INSECURE=true", "_HEADERS=key = a%2Cb,\r", "_METRICS_HEADERS=key=own", "_COMPRESSION= GZIP", "_LOGS_COMPRESSION=none")})
	if err != nil {
		t.Fatal(err)
	}
	_, span := otel.Tracer(scope).Start(t.Context(), "step")
	span.End()
	tel.Log.Debug("too fine")
	tel.Log.Info("stray \xff byte", "signal", traces, "text", "\xfe")
	tel.Shutdown()

	mu.Lock()
	defer mu.Unlock()
	want := map[string]string{"/opentelemetry.proto.collector.trace.v1.TraceService/Export": "a,b gzip", "/v1/logs": "a,b ", "/v1/metrics": "own gzip"}
	if diff := cmp.Diff(want, headers); diff != "" {
		t.Error(diff)
	}
	if got := bodies["/v1/logs"]; !strings.Contains(got, "stray \uFFFD byte") || strings.Contains(got, "too fine") || strings.Contains(got, "unhandled") {
		t.Errorf("the exported logs are %q", got)
	}
}
