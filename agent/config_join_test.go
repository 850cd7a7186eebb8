package agent

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	certutil "k8s.io/client-go/util/cert"
)

const (
	tokenSecret = "hunter2hunter2xy"
	withToken   = "VKUBELET_TOKEN=abcdef." + tokenSecret
	withServer  = "VKUBELET_SERVER=127.0.0.1:1"
	someHash    = "aaaabbbbccccddddeeeeFFFF0000111122223333444455556666777788889999"
	withHash    = "VKUBELET_CA_CERT_HASH=" + someHash
)

func unjoined(t *testing.T, settings ...string) []string {
	return append([]string{"KUBECONFIG=", "VKUBELET_STATE_DIR=" + filepath.Join(t.TempDir(), "state")}, settings...)
}

func TestJoiningValuesAsPeoplePasteThem(t *testing.T) {
	config, err := LoadConfig(environ(t, unjoined(t, withServer, strings.ToUpper(withToken)+" ", withHash+", SHA256:"+someHash+",")...))
	if err != nil {
		t.Fatal(err)
	}
	hash, joining := "sha256:"+strings.ToLower(someHash), config.joining
	if joining.Server != "https://127.0.0.1:1" || joining.Token != "abcdef."+tokenSecret || !slices.Equal(joining.CAHashes, []string{hash, hash}) {
		t.Errorf("got %+v", joining)
	}
	if _, err := os.Stat(string(config.StateDir)); config.credentials != nil || err == nil {
		t.Error("loading the configuration made credentials or a state directory")
	}
}

func TestJoiningMistakes(t *testing.T) {
	const file = "VKUBELET_BOOTSTRAP_KUBECONFIG="
	insecure := strings.Replace(kubeconfig, "{server", "{insecure-skip-tls-verify: true, server", 1)
	cert, key, err := certutil.GenerateSelfSignedCertKey("node", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	for want, settings := range map[string][]string{
		"VKUBELET_CA_CERT_HASH is not set: VKUBELET_TOKEN needs it": {withServer, withToken},
		"VKUBELET_SERVER is not set":                                {withToken, withHash},
		"VKUBELET_TOKEN is not set: this node has not joined":       {withServer, withHash},
		"joining needs https":                                       {"VKUBELET_SERVER=http://127.0.0.1:1", withToken, withHash},
		"not a SHA-256 hash":                                        {withServer, withToken, withHash + "0"},
		"belongs in VKUBELET_TOKEN":                                 {"VKUBELET_SERVER=abcdef." + tokenSecret, withToken, withHash},
		`"abcdef.***"`:                                              {withServer, withToken, "VKUBELET_CA_CERT_HASH=abcdef." + tokenSecret},
		"VKUBELET_TOKEN=(hidden): not 6 letters":                    {withServer, withToken + "0", withHash},
		"a token of k3s's own":                                      {withServer, "VKUBELET_TOKEN=K10ab::server:" + tokenSecret, withHash},
		"gets credentials of its own":                               {withServer, withToken, withHash, "KUBECONFIG=" + writeFile(t, kubeconfig)},
		"another way to join":                                       {withToken, file + writeFile(t, kubeconfig)},
		"/none does not exist":                                      {file + "/none"},
		"needs a verified server":                                   {file + writeFile(t, insecure)},
		"matches no authority":                                      {file + writeFile(t, kubeconfig), withHash},
		"or join with VKUBELET_SERVER":                              {},
		"already gives the certificate": {
			withServer, withToken, withHash, "VKUBELET_SERVING_CERT_CSR=true",
			"APISERVER_CERT_LOCATION=" + writeFile(t, string(cert)), "APISERVER_KEY_LOCATION=" + writeFile(t, string(key)),
		},
	} {
		got := mistakes(t, unjoined(t, settings...)...)
		if len(got) != 1 || !strings.Contains(got[0], want) || strings.Contains(got[0], tokenSecret) {
			t.Errorf("got %q, want one mistake with %q and no token", got, want)
		}
	}
}

func TestPrintConfig(t *testing.T) {
	var page strings.Builder
	err := PrintConfig(&page, environ(t, unjoined(t, withServer, withToken, "VKUBELET_PODS=many", "VKUBELET_MEMORY=8 GiB",
		"OTEL_EXPORTER_OTLP_TRACES_HEADERS=key=hunter2", "OTEL_EXPORTER_OTLP_ENDPOINT=https://me:hunter2@127.0.0.1", "OTEL_SERVICE_NAME=edge")...))
	if wrong, ok := errors.AsType[*ConfigError](err); !ok || len(wrong.Mistakes) != 2 {
		t.Errorf("got %v, want two mistakes", err)
	}
	want := []string{"VKUBELET_TOKEN=(hidden)\n", `VKUBELET_PODS="many"  (not valid)`, "VKUBELET_MEMORY=8Gi\n", "KUBELET_PORT=10250  (not set)", "OTEL_SERVICE_NAME=edge"}
	for _, v := range Variables() {
		want = append(want, "\n"+v.Name+"=", v.Meaning)
	}
	for _, part := range want {
		if !strings.Contains(page.String(), part) {
			t.Errorf("no %q", part)
		}
	}
	if strings.Contains(page.String(), "hunter2") || strings.Contains(page.String(), tokenSecret) {
		t.Errorf("a secret is in:\n%s", &page)
	}
}

func TestSettingsCanBeReadBack(t *testing.T) {
	config, err := LoadConfig(environ(t, "VKUBELET_NODE_LABELS=b=2,a=1", "VKUBELET_EXTENDED_RESOURCES=example.com/gpu=2000", "VKUBELET_CPU=1.5",
		"VKUBELET_MEMORY=1.5G", "VKUBELET_METRICS_ADDR=off", "VKUBELET_LOG_LEVEL=trace", "VKUBELET_EVICTION_DISK=2Gi", "VKUBELET_NODE_IP=::1",
		"VKUBELET_REGISTRY_MIRRORS=docker.io=https://mirror.example", "VKUBELET_CNI_BIN_DIR=/a:/b", "VKUBELET_CLUSTER_DNS=10.0.0.1,10.0.0.2"))
	if err != nil {
		t.Fatal(err)
	}
	printed := map[string]string{}
	for _, setting := range config.Settings() {
		printed[setting.Name] = setting.Value
	}
	again, err := LoadConfig(printed)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(config, again, cmpopts.IgnoreUnexported(Config{}), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
		t.Error(diff)
	}
}
