package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

const (
	scrapes = 5
	// afterScrape takes in the work that a scrape leaves behind, such as a garbage collection.
	afterScrape = 500 * time.Millisecond
)

// measureScrapes reads the paths that kube-prometheus-stack does, compressed and over one connection. It takes off
// what the contender would have used anyway, which for the kubelet includes cAdvisor's own measuring.
func (a *arena) measureScrapes(ctx context.Context, c *contender, pods []string, idleMillicores float64, into samples) error {
	scrape, err := a.scraper(ctx, c.nodes[0])
	if err != nil {
		return err
	}
	for round := range scrapes + 1 {
		// No round may be served from what the last one measured.
		before, err := c.usageAfter(ctx, a.idle/2)
		if err != nil {
			return err
		}
		cadvisor, err := scrape()
		if err != nil {
			return err
		}
		after, err := c.usageAfter(ctx, afterScrape)
		if err != nil {
			return err
		}
		// The first round pays for the handshake and the authorisation.
		if round == 0 {
			continue
		}
		for _, pod := range pods {
			if !strings.Contains(cadvisor, fmt.Sprintf(`pod=%q`, pod)) {
				return fmt.Errorf("the metrics of %s lack the pod %s", c.name, pod)
			}
		}
		into.add(scrapeCPU, milliseconds(after.cpu-before.cpu)-idleMillicores*after.at.Sub(before.at).Seconds())
	}
	return nil
}

// scraper returns a function that gives the page of cAdvisor, having read the other two.
func (a *arena) scraper(ctx context.Context, name string) (func() (string, error), error) {
	node, err := a.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	admin, err := a.cluster.CA.Issue(controlplane.Admin())
	if err != nil {
		return nil, err
	}
	client, err := rest.HTTPClientFor(&rest.Config{
		TLSClientConfig: rest.TLSClientConfig{Insecure: true, CertData: admin.Cert, KeyData: admin.Key}, Timeout: a.stepPatience,
	})
	if err != nil {
		return nil, err
	}
	address := "https://" + net.JoinHostPort(machine.IP, fmt.Sprint(node.Status.DaemonEndpoints.KubeletEndpoint.Port))
	return func() (page string, err error) {
		for _, path := range []string{"/metrics", "/metrics/probes", "/metrics/cadvisor"} {
			if page, err = fetchPage(ctx, client, address+path); err != nil {
				return "", err
			}
		}
		return page, nil
	}, nil
}

func fetchPage(ctx context.Context, client *http.Client, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("GET %s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}
