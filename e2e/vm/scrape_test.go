package vm

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// page is an answer of the kubelet API.
type page string

func (s *story) scrape(t *testing.T, path string) page {
	t.Helper()
	admin, err := s.Config(controlplane.Admin())
	expect.NoError(t, err)
	status, body := harness.Request(t, &rest.Config{
		Host:            fmt.Sprint("https://127.0.0.1:", s.vm.kubeletPort),
		TLSClientConfig: rest.TLSClientConfig{Insecure: true, CertData: admin.CertData, KeyData: admin.KeyData},
	}, http.MethodGet, path)
	expect.Equal(t, "the status of "+path, status, http.StatusOK)
	return page(body)
}

func (s *story) awaitPage(t *testing.T, path, part string) {
	t.Helper()
	expect.Eventually(t, path, func(context.Context) error {
		if text := s.scrape(t, path); !strings.Contains(string(text), part) {
			return fmt.Errorf("it lacks %s", part)
		}
		return nil
	})
}

func (s *story) summary(t *testing.T) (summary statsapi.Summary) {
	t.Helper()
	expect.NoError(t, json.Unmarshal([]byte(s.scrape(t, "/stats/summary")), &summary))
	return summary
}

// value is that of the one series that has the name and the labels, or -1. The name may be followed by more labels.
func (p page) value(t *testing.T, series string, labels ...string) float64 {
	t.Helper()
	words := strings.Fields(series)
	var found []string
	for line := range strings.Lines(string(p)) {
		lacks := func(label string) bool {
			return !strings.Contains(line, "{"+label) && !strings.Contains(line, ","+label)
		}
		if rest, ok := strings.CutPrefix(line, words[0]); ok && strings.ContainsAny(rest[:1], "{ ") && !slices.ContainsFunc(append(words[1:], labels...), lacks) {
			found = append(found, rest)
		}
	}
	if len(found) != 1 {
		t.Errorf("%s %s has the series %q, not one", series, labels, found)
		return -1
	}
	return number(t, strings.Fields(found[0][strings.LastIndex(found[0], "}")+1:])[0])
}

func number(t *testing.T, text string) float64 {
	t.Helper()
	value, err := strconv.ParseFloat(text, 64)
	expect.NoError(t, err)
	return value
}

func expectWithin(t *testing.T, what string, got, least, most float64) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s is %f, not from %f to %f", what, got, least, most)
	}
}
