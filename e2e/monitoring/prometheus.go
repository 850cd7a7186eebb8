package monitoring

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// Prometheus is the address of a running one.
type Prometheus string

// StartPrometheus runs the program until the test ends.
func StartPrometheus(t *testing.T, program, config string) Prometheus {
	t.Helper()
	dir, address := t.TempDir(), FreeAddress(t)
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "prometheus.yaml"), []byte(config), 0o600))
	cmd := exec.Command(program, "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--web.listen-address="+address)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir}
	log := filepath.Join(dir, "prometheus.log")
	process, err := child.Start(cmd, log)
	expect.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("the end of %s:\n%s", log, child.Tail(log, 20))
		}
	})
	return Prometheus(address)
}

// FreeAddress is on loopback.
func FreeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// Sample is one series of a query's result.
type Sample struct {
	Labels map[string]string
	Value  float64
}

// Query evaluates an expression that gives a vector.
func (p Prometheus) Query(ctx context.Context, expr string) ([]Sample, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+string(p)+"/api/v1/query?query="+url.QueryEscape(expr), nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var reply struct {
		Error string
		Data  struct {
			Result []struct {
				Metric map[string]string
				Value  [2]json.RawMessage
			}
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil {
		return nil, err
	}
	if reply.Error != "" {
		return nil, errors.New(reply.Error)
	}
	samples := make([]Sample, len(reply.Data.Result))
	for i, result := range reply.Data.Result {
		text, _ := strconv.Unquote(string(result.Value[1])) // An empty text is no number either.
		if samples[i].Value, err = strconv.ParseFloat(text, 64); err != nil {
			return nil, fmt.Errorf("the value %s: %w", result.Value[1], err)
		}
		samples[i].Labels = result.Metric
	}
	return samples, nil
}

// Await waits until the query gives at least one number.
func (p Prometheus) Await(t *testing.T, expr string) {
	t.Helper()
	expect.Eventually(t, expr, func(ctx context.Context) error {
		samples, err := p.Query(ctx, expr)
		if err == nil && !slices.ContainsFunc(samples, func(s Sample) bool { return !math.IsNaN(s.Value) }) {
			return errors.New("no data")
		}
		return err
	})
}
