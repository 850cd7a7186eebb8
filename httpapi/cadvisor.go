package httpapi

import (
	"compress/gzip"
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"

	"github.com/vkubelet/vkubelet/httpapi/cadvisor"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// maxCadvisorScrapes bounds the measurements and compressors in memory. Further scrapes wait.
	maxCadvisorScrapes = 4
	// cadvisorTimeout bounds a measurement, and then the client's reading of it.
	cadvisorTimeout = 30 * time.Second
)

// cadvisorEndpoint serves /metrics/cadvisor.
type cadvisorEndpoint struct {
	kubelet *kubelet
	scrapes *semaphore.Weighted
	// measuring lets scrapes that overlap share one measurement.
	measuring singleflight.Group
	// compressors holds each *gzip.Writer, which takes a megabyte, until a collection frees it.
	compressors sync.Pool
}

func (k *kubelet) cadvisorMetrics() handler {
	return (&cadvisorEndpoint{kubelet: k, scrapes: semaphore.NewWeighted(maxCadvisorScrapes)}).serve
}

func (c *cadvisorEndpoint) serve(w http.ResponseWriter, r *http.Request) error {
	if err := c.scrapes.Acquire(r.Context(), 1); err != nil {
		return err
	}
	defer c.scrapes.Release(1)
	measured, err, _ := c.measuring.Do("", func() (any, error) { return c.measure() })
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	var metrics *provider.CgroupMetrics
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		// An error would show the node as a target that is down.
		return nil
	case err != nil:
		c.kubelet.logFailure(r, err)
	default:
		metrics = measured.(*provider.CgroupMetrics)
	}
	c.write(w, r, metrics)
	return nil
}

// measure outlasts the scrape that began it, as others may be waiting.
func (c *cadvisorEndpoint) measure() (*provider.CgroupMetrics, error) {
	k := c.kubelet
	ctx, cancel := context.WithTimeout(k.stopping, cadvisorTimeout)
	defer cancel()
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

// write ignores errors, which mean that the client is gone or too slow.
func (c *cadvisorEndpoint) write(w http.ResponseWriter, r *http.Request, metrics *provider.CgroupMetrics) {
	now := time.Now()
	_ = http.NewResponseController(w).SetWriteDeadline(now.Add(cadvisorTimeout))
	w.Header().Set("Vary", "Accept-Encoding")
	if !acceptsGzip(r) {
		_ = cadvisor.Write(w, metrics, now)
		return
	}
	w.Header().Set("Content-Encoding", "gzip")
	compressor, reused := c.compressors.Get().(*gzip.Writer)
	if !reused {
		compressor, _ = gzip.NewWriterLevel(nil, gzip.BestSpeed)
	}
	compressor.Reset(w)
	_ = cadvisor.Write(compressor, metrics, now)
	_ = compressor.Close()
	c.compressors.Put(compressor)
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
