package httpapi

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/vkubelet/vkubelet/httpapi/cadvisor"
	"github.com/vkubelet/vkubelet/provider"
)

const cadvisorTimeout = 30 * time.Second

// cadvisorMetrics keeps the page compressed, so a slow client holds little memory and nothing that others wait for.
func (k *kubelet) cadvisorMetrics() handler {
	pages := &sharedMeasurement[[]byte]{stopping: k.stopping, timeout: cadvisorTimeout, measure: func(ctx context.Context) ([]byte, error) {
		metrics, err := k.measureCgroups(ctx)
		if err != nil {
			return nil, err
		}
		return compressedPage(metrics), nil
	}}
	return func(w http.ResponseWriter, r *http.Request) error {
		page, err := pages.await(r.Context())
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		switch {
		case errors.Is(err, errors.ErrUnsupported):
			// An error would show the node as a target that is down.
			return nil
		case err != nil:
			k.logFailure(r, err)
			page = compressedPage(nil)
		}
		w.Header().Set("Vary", "Accept-Encoding")
		// Writes fail only if the client is gone or too slow.
		if acceptsGzip(r) {
			w.Header().Set("Content-Encoding", "gzip")
			_, _ = w.Write(page)
			return nil
		}
		text, err := gzip.NewReader(bytes.NewReader(page))
		if err == nil {
			_, _ = io.Copy(w, text)
		}
		return err
	}
}

func (k *kubelet) measureCgroups(ctx context.Context) (*provider.CgroupMetrics, error) {
	if own, ok := k.Provider.(provider.CgroupMetricsReader); ok {
		if metrics, err := own.CgroupMetrics(ctx); !errors.Is(err, errors.ErrUnsupported) {
			return metrics, err
		}
	}
	reader, ok := k.Provider.(provider.StatsReader)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	summary, err := reader.Stats(ctx)
	if err != nil {
		return nil, err
	}
	return cadvisor.FromSummary(summary, k.Pods.Pod), nil
}

// compressedPage ignores errors, of which a buffer has none.
func compressedPage(metrics *provider.CgroupMetrics) []byte {
	var page bytes.Buffer
	compressor, _ := gzip.NewWriterLevel(&page, gzip.BestSpeed)
	_ = cadvisor.Write(compressor, metrics, time.Now())
	_ = compressor.Close()
	return page.Bytes()
}

func acceptsGzip(r *http.Request) bool {
	for coding := range strings.SplitSeq(r.Header.Get("Accept-Encoding"), ",") {
		if name, parameter, _ := strings.Cut(coding, ";"); strings.TrimSpace(name) == "gzip" {
			weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
			return err != nil || weight > 0
		}
	}
	return false
}
