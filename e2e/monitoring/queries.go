// Package monitoring reads the alert rules and the dashboard in deploy/. Its tests,
// which `make test-monitoring` runs, put a real Prometheus and a real
// metrics-server beside a node.
package monitoring

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"sigs.k8s.io/yaml"
)

// Query is PromQL, and the alert or the panel that it belongs to.
type Query struct {
	Owner, Expr string
}

// Metrics returns the names that come before a label matcher, or are spelt as an agent's.
func (q Query) Metrics() []string {
	var names []string
	for _, match := range regexp.MustCompile(`(\w+)\{|\b((?:vkubelet|process|go)_\w+)`).FindAllStringSubmatch(q.Expr, -1) {
		names = append(names, cmp.Or(match[1], match[2]))
	}
	return names
}

// OfGateway reports whether a metric is served only where the gateway is in use.
func OfGateway(metric string) bool { return strings.HasPrefix(metric, "vkubelet_gateway_") }

// AlertQueries reads alerts.yaml in the folder deploy.
func AlertQueries(deploy string) ([]Query, error) {
	text, err := os.ReadFile(filepath.Join(deploy, "alerts.yaml"))
	if err != nil {
		return nil, err
	}
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	if err := yaml.Unmarshal(text, &file); err != nil {
		return nil, err
	}
	var queries []Query
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			queries = append(queries, Query{rule.Alert, rule.Expr})
		}
	}
	return queries, nil
}

// PanelQueries reads dashboard.json in the folder deploy. Its variables are left in.
func PanelQueries(deploy string) ([]Query, error) {
	text, err := os.ReadFile(filepath.Join(deploy, "dashboard.json"))
	if err != nil {
		return nil, err
	}
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	if err := json.Unmarshal(text, &dashboard); err != nil {
		return nil, err
	}
	var queries []Query
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, Query{panel.Title, target.Expr})
		}
	}
	return queries, nil
}
