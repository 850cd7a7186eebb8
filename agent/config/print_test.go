package config

import (
	"errors"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func TestPrintConfig(t *testing.T) {
	var page strings.Builder
	config, err := load(environ(t, unjoined(t, withServer, withToken, "VKUBELET_PODS=many", "VKUBELET_MEMORY=8 GiB",
		"OTEL_EXPORTER_OTLP_TRACES_HEADERS=key=hunter2", "OTEL_EXPORTER_OTLP_ENDPOINT=https://me:hunter2@127.0.0.1", "OTEL_SERVICE_NAME=edge")...))
	if wrong, ok := errors.AsType[*Error](err); !ok || len(wrong.Mistakes) != 2 {
		t.Errorf("got %v, want two mistakes", err)
	}
	if err := config.Print(&page); err != nil {
		t.Fatal(err)
	}
	want := []string{"VKUBELET_TOKEN=(hidden)\n", `VKUBELET_PODS="many"  (not valid)`, "VKUBELET_MEMORY=8Gi\n", "KUBELET_PORT=10250  (not set)", "OTEL_SERVICE_NAME=edge"}
	for _, v := range config.Loader.Variables {
		want = append(want, "\n"+v.Name+"=", v.Meaning)
	}
	for _, part := range want {
		if !strings.Contains(page.String(), part) {
			t.Errorf("no %q", part)
		}
	}
	set, rest, _ := strings.Cut(page.String(), "\n# ")
	for _, v := range config.Loader.Variables {
		line := "\n" + v.Name + "="
		if isSet := v.Given != ""; strings.Contains(set, line) != isSet || strings.Contains(rest, line) == isSet {
			t.Errorf("%s is not in its one place, which is the first section only if it is set", v.Name)
		}
	}
	if !strings.Contains(set, "\nOTEL_SERVICE_NAME=") {
		t.Errorf("the first section lacks the telemetry that is set:\n%s", set)
	}
	if strings.Contains(page.String(), "hunter2") || strings.Contains(page.String(), tokenSecret) {
		t.Errorf("a secret is in:\n%s", &page)
	}
}

func TestSettingsCanBeReadBack(t *testing.T) {
	config, err := load(environ(t, "VKUBELET_NODE_LABELS=b=2,a=1", "VKUBELET_EXTENDED_RESOURCES=example.com/gpu=2000", "VKUBELET_CPU=1.5",
		"VKUBELET_MEMORY=1.5G", "VKUBELET_METRICS_ADDR=off", "VKUBELET_LOG_LEVEL=trace", "VKUBELET_EVICTION_DISK=2Gi", "VKUBELET_NODE_IP=::1",
		"VKUBELET_REGISTRY_MIRRORS=docker.io=https://mirror.example", "VKUBELET_CNI_BIN_DIR=/a:/b", "VKUBELET_CLUSTER_DNS=10.0.0.1,10.0.0.2"))
	if err != nil {
		t.Fatal(err)
	}
	printed := map[string]string{}
	for _, setting := range config.Settings() {
		printed[setting.Name] = setting.Value
	}
	again, err := load(printed)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(config, again, cmpopts.IgnoreUnexported(Config{}), cmpopts.IgnoreFields(Config{}, "Program", "Kind", "Loader", "Credentials"),
		cmpopts.EquateComparable(netip.Addr{})); diff != "" {
		t.Error(diff)
	}
	if diff := cmp.Diff(config.Settings(), again.Settings()); diff != "" {
		t.Error(diff)
	}
}

func TestSampleFileWorksWithEveryLineOn(t *testing.T) {
	sample, err := os.ReadFile("../../deploy/vkubelet.env")
	if err != nil {
		t.Fatal(err)
	}
	var settings []string
	for line := range strings.Lines(string(sample)) {
		// To systemd, a backslash at the end of a comment may continue it.
		if line != "\n" && !strings.HasPrefix(line, "#") || strings.Contains(line, `\`) {
			t.Errorf("%q is not a plain comment", line)
		}
		if regexp.MustCompile(`^#\w+=.`).MatchString(line) {
			settings = append(settings, strings.TrimSpace(line[1:]))
		}
	}
	all, err := load(environ(t, settings...))
	if err != nil {
		t.Fatal(err)
	}
	none, err := load(environ(t, "VKUBELET_PROVIDER=container", "KUBECONFIG="+all.Kubeconfig[0]))
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(none.Settings(), all.Settings()); diff != "" {
		t.Errorf("the sample's values are not the defaults:\n%s", diff)
	}
}
