package config

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	v1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/container/evict"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/plugin"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/setting"
)

const kubeconfig = `
apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {token: hunter2}}]
`

func stock() Program {
	return Program{Name: "vkubelet", DirName: "vkubelet", Kinds: []provider.Kind{container.Kind(), process.Kind(), cluster.Kind(), plugin.Kind(), mock.Kind()}}
}

func load(environ map[string]string) (*Config, error) { return Load(stock(), environ) }

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// environ is a valid environment with NAME=value settings on top.
func environ(t *testing.T, settings ...string) map[string]string {
	t.Helper()
	all := map[string]string{"VKUBELET_PROVIDER": "mock", "KUBECONFIG": writeFile(t, kubeconfig), "HOME": "/home/u"}
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		all[name] = value
	}
	return all
}

func mistakes(t *testing.T, settings ...string) []string {
	t.Helper()
	_, err := load(environ(t, settings...))
	all, ok := errors.AsType[*Error](err)
	if !ok {
		t.Errorf("%q: got %v, want a Error", settings, err)
		return nil
	}
	return all.Mistakes
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	for _, tc := range []struct {
		setting, field string
		want           any
	}{
		{"VKUBELET_PROVIDER= Mock\r", "Provider", "mock"},
		{`VKUBELET_PROVIDER="mock"` + "\r", "Provider", "mock"},
		{"VKUBELET_TAINT_EFFECT=noexecute", "TaintEffect", v1.TaintEffectNoExecute},
		{"VKUBELET_POD_NETWORK=Bridge", "Bridge", network.BridgeChoice(true)},
		{"VKUBELET_CLUSTER_DNS=10.96.0.10, FD00::A,", "ClusterDNS", setting.Addresses{"10.96.0.10", "fd00::a"}},
		{"VKUBELET_CLUSTER_DOMAIN=Corp.Example.", "ClusterDomain", setting.Domain("corp.example")},
		{"VKUBELET_ALLOWED_UNSAFE_SYSCTLS=net/core/somaxconn, kernel.msg*", "UnsafeSysctls", container.Sysctls{"net.core.somaxconn", "kernel.msg*"}},
		{"VKUBELET_PLAIN_HTTP_REGISTRIES=Lab:5000,[fd00::1]:80", "PlainHTTP", setting.Registries{"lab:5000", "[fd00::1]:80"}},
		{"VKUBELET_RESERVED_CPU=0", "ReservedCPU", setting.MilliCPU(0)},
		{"VKUBELET_EVICTION_MEMORY=0", "MemoryBytes", setting.Bytes(0)},
		{"VKUBELET_EVICTION_DISK=0", "DiskFree", evict.DiskShare{}},
		{"VKUBELET_EVICTION_DISK=5 %", "DiskFree", evict.DiskShare{Percent: 5}},
		{"VKUBELET_EVICTION_DISK=2Gi", "DiskFree", evict.DiskShare{Size: 2 << 30}},
		{"VKUBELET_TAINT_VALUE=", "TaintValue", setting.LabelValue("mock")},
		{"VK_TAINT_KEY=example.com/k", "TaintKey", "example.com/k"},
		{"VKUBELET_DISABLE_TAINT=YES", "DisableTaint", true},
		{"VKUBELET_NODE_LEASE=Off", "NodeLease", false},
		{"VKUBELET_NODE_LEASE= ", "NodeLease", true},
		{"VKUBELET_NODE_NAME=", "NodeName", "virtual-kubelet"},
		{"DEFAULT_NODE_NAME=Edge-1", "NodeName", "edge-1"},
		{"VKUBELET_POD_IP=::ffff:10.0.0.1", "NodeIP", netip.MustParseAddr("10.0.0.1")},
		{"VKUBELET_LISTEN_ADDRESS=127.0.0.2", "NodeIP", netip.MustParseAddr("127.0.0.2")},
		{"VKUBELET_LISTEN_ADDRESS=0.0.0.0", "NodeIP", netip.Addr{}},
		{`VKUBELET_NODE_LABELS=a = b, c="D",e=,`, "NodeLabels", setting.Labels{"a": "b", "c": "D", "e": ""}},
		{"VKUBELET_OS=Windows", "OS", "windows"},
		{"VKUBELET_CPU=0.5", "CPU", setting.MilliCPU(500)},
		{"VKUBELET_CPU=1500m", "CPU", setting.MilliCPU(1500)},
		{"VKUBELET_MEMORY=8 GiB", "Memory", setting.Bytes(8 << 30)},
		{"VKUBELET_MEMORY=1.5G", "Memory", setting.Bytes(1_500_000_000)},
		{"VKUBELET_POD_LOG_MAX_SIZE=", "LogMaxSize", setting.Bytes(10 << 20)},
		{"VKUBELET_RESYNC_PERIOD=1M 30S", "ResyncPeriod", 90 * time.Second},
		{"VKUBELET_STARTUP_TIMEOUT=0", "StartupTimeout", time.Duration(0)},
		{"KUBELET_PORT=0", "KubeletPort", 0},
		{"VKUBELET_METRICS_ADDR=OFF", "MetricsAddr", setting.BindAddress("")},
		{"VKUBELET_METRICS_ADDR=[::1]:0", "MetricsAddr", setting.BindAddress("[::1]:0")},
		{"VKUBELET_SERVER=10.0.0.1:6443", "Server", setting.ServerURL("https://10.0.0.1:6443")},
		{"VKUBELET_STATE_DIR=~/state/", "StateDir", setting.Path("/home/u/state")},
		{"STATE_DIRECTORY=/a:/b", "StateDir", setting.Path("/a")},
		{"VKUBELET_LOG_LEVEL=TRACE", "LogLevel", LogLevel(-8)},
		{"VKUBELET_PROCESS_UID_RANGE=1000 - 1999", "UIDs", process.UIDRange{First: 1000, Last: 1999}},
		{"VKUBELET_PROCESS_PATH=/bin: /sbin:", "Path", setting.SearchPath("/bin:/sbin")},
	} {
		if got := valueOf(t, tc.setting, tc.field); !reflect.DeepEqual(got, tc.want) {
			t.Errorf("%q: %s is %v, want %v", tc.setting, tc.field, got, tc.want)
		}
	}
}

// valueOf loads a setting, and returns the field of this name, whether it is the agent's or a provider's.
func valueOf(t *testing.T, given, field string) any {
	t.Helper()
	containers, processes := new(container.Settings), new(process.Settings)
	listed := stock().Kinds
	listed[0].Settings = func() provider.Settings { return containers }
	listed[1].Settings = func() provider.Settings { return processes }
	config, err := Load(Program{Kinds: listed}, environ(t, given))
	if err != nil {
		t.Fatalf("%q: %v", given, err)
	}
	for _, holder := range []any{config, containers, &containers.Supervisor, &containers.Network, &containers.DNS, &containers.Images, &containers.Eviction, processes} {
		if value := reflect.ValueOf(holder).Elem().FieldByName(field); value.IsValid() {
			return value.Interface()
		}
	}
	t.Fatalf("no settings have the field %s", field)
	return nil
}

func TestMistakeNamesVariableValueAndCause(t *testing.T) {
	for setting, cause := range map[string]string{
		"VKUBELET_PROVIDER=docker":                           "allowed: container, process, cluster, plugin, mock",
		"VKUBELET_CLUSTER_DNS=10.96.0.10:53":                 "not a server's IP address",
		"VKUBELET_CLUSTER_DOMAIN=a b":                        "not a DNS name",
		"VKUBELET_ALLOWED_UNSAFE_SYSCTLS=vm.swappiness":      "whole host",
		"VKUBELET_ALLOWED_UNSAFE_SYSCTLS=*":                  "not the name of a sysctl",
		"VKUBELET_PLAIN_HTTP_REGISTRIES=http://lab":          "host:port",
		"VKUBELET_REGISTRY_MIRRORS=https://mirror.example":   "does not start with a registry",
		"VKUBELET_REGISTRY_MIRRORS=lab=ftp://mirror.example": "http or https",
		"VKUBELET_EVICTION_DISK=10":                          "as in 10%",
		"VKUBELET_EVICTION_DISK=100%":                        "below 100",
		"VKUBELET_POD_MAX_PIDS=-1":                           "too small",
		"VKUBELET_MEMORY=512m":                               "write 512Mi",
		"VKUBELET_MEMORY=8GB":                                "8Gi or 8G",
		"VKUBELET_MEMORY=512":                                "too small",
		"VKUBELET_MEMORY=99999999999Pi":                      "too large",
		"VKUBELET_CPU=500M":                                  "not a number of cores",
		"VKUBELET_CPU=1,5":                                   "not a number of cores",
		"VKUBELET_CPU=0":                                     "too small",
		"VKUBELET_PODS=0":                                    "at least 1",
		"VKUBELET_PODS=1,000":                                "not a whole number",
		"VKUBELET_RESYNC_PERIOD=30":                          "as in 30s",
		"VKUBELET_STARTUP_TIMEOUT=-1s":                       "too small",
		"VKUBELET_MAX_RESTART_BACKOFF=6m":                    "from 1s to 5m",
		"VKUBELET_POD_LOG_MAX_FILES=1":                       "at least 2",
		"VKUBELET_DISABLE_TAINT=maybe":                       "true or false",
		"KUBELET_PORT=65536":                                 "from 0 to 65535",
		"KUBELET_PORT=10255":                                 "same port",
		"KUBELET_PORT=tcp://10.96.0.7:10250":                 "enableServiceLinks",
		"VKUBELET_METRICS_ADDR=10255":                        "host:port",
		"DEFAULT_NODE_NAME=my_node":                          "cannot name a Node",
		"VKUBELET_NODE_IP=0.0.0.0":                           "cannot connect",
		"VKUBELET_NODE_IP=10.0.0.1/24":                       "one IPv4 or IPv6 address",
		"VKUBELET_NODE_LABELS=a:b":                           "no equals sign",
		"VKUBELET_NODE_LABELS=a=b c=d":                       "not a valid label value",
		"VKUBELET_NODE_LABELS=a=b,a=c":                       "two values",
		"VKUBELET_NODE_LABELS=kubernetes.io/os=darwin":       "VKUBELET_OS",
		"VKUBELET_EXTENDED_RESOURCES=gpu=1":                  "no extended resource",
		"VKUBELET_EXTENDED_RESOURCES=a.io/gpu=0.5":           "not a whole number",
		"VKUBELET_EXTENDED_RESOURCES=a.io/gpu=-1":            "not a whole number",
		"VKUBELET_EXTENDED_RESOURCES=a.io/gpu=":              "not a whole number",
		"VKUBELET_TAINT_KEY=a=b:NoSchedule":                  "not a valid key",
		"VKUBELET_NAMESPACE=a,b":                             "one namespace",
		"VKUBELET_STATE_DIR=$HOME/state":                     "no shell",
		"VKUBELET_STATE_DIR=/state # on the big disk":        "comment",
		"VKUBELET_PROCESS_UID_RANGE=0-10":                    "root",
		"VKUBELET_PROCESS_UID_RANGE=20-10":                   "ends before",
		"VKUBELET_PROCESS_PATH=/opt/bin:$PATH":               "absolute",
		"KUBECONFIG=/no/such/file":                           "does not exist",
		"APISERVER_CA_CERT_LOCATION=/no/such/file":           "no such file",
		"KUBECONFIG=" + writeFile(t, "{"):                    "is not a valid kubeconfig",
		"KUBECONFIG=" + writeFile(t, ""):                     "current-context",
		"APISERVER_CA_CERT_LOCATION=" + writeFile(t, ""):     "certificates",
	} {
		name, value, _ := strings.Cut(setting, "=")
		got := mistakes(t, setting)
		if len(got) != 1 || !strings.HasPrefix(got[0], fmt.Sprintf("%s=%q: ", name, value)) ||
			!strings.Contains(got[0], cause) || !strings.Contains(got[0], "; allowed: ") {
			t.Errorf("%s: got %q, want one mistake with %q", setting, got, cause)
		}
	}
}

func TestMistakesComeTogether(t *testing.T) {
	got := mistakes(t, "VKUBELET_PROVIDER=process", "VKUBELET_OS=windows", "KUBECONFIG=/none", "VKUBELET_PODS=x",
		"VKUBELET_NODE_NAME=a", "DEFAULT_NODE_NAME=b", "APISERVER_CERT_LOCATION="+writeFile(t, ""))
	want := []string{"KUBECONFIG=", `DEFAULT_NODE_NAME="b"`, "VKUBELET_OS=", "VKUBELET_PODS=", "APISERVER_KEY_LOCATION is not set"}
	if len(got) != len(want) {
		t.Fatalf("got %q, want %d mistakes", got, len(want))
	}
	for i := range want {
		if !strings.Contains(got[i], want[i]) {
			t.Errorf("got %q, want %q in it", got[i], want[i])
		}
	}
}

func TestMistakesHoldNoSecret(t *testing.T) {
	for _, setting := range []string{
		"VKUBELET_SERVER=https://admin:hunter2@example.com",
		"VKUBELET_SERVER=https://hunter2@example.com",
		"VKUBELET_SERVER=https://admin:hunter2 %zz@example.com",
		"VKUBELET_SERVER=https://example.com?token=hunter2",
		"VKUBELET_SERVER=example.com:6443 --token hunter2",
		"KUBECONFIG=" + kubeconfig,
		"KUBECONFIG=" + writeFile(t, strings.Replace(kubeconfig, "https://", "https://u:hunter2@", 1)),
		"APISERVER_KEY_LOCATION=" + strings.Repeat("hunter2", 40),
	} {
		if got := strings.Join(mistakes(t, setting), "\n"); strings.Contains(got, "hunter2") {
			t.Errorf("the secret is in %q", got)
		}
	}
}

func TestServingPair(t *testing.T) {
	var certs, keys [2]string
	for i := range certs {
		cert, key, err := certutil.GenerateSelfSignedCertKey("node", nil, nil)
		if err != nil {
			t.Fatal(err)
		}
		certs[i], keys[i] = "APISERVER_CERT_LOCATION="+writeFile(t, string(cert)), "APISERVER_KEY_LOCATION="+writeFile(t, string(key))
	}
	if config, err := load(environ(t, certs[0], keys[0])); err != nil || config.ServingCert.Leaf.DNSNames[0] != "node" {
		t.Errorf("a good pair was not loaded: %v", err)
	}
	if got := mistakes(t, certs[0], keys[1]); len(got) != 1 || !strings.Contains(got[0], "makes no pair") {
		t.Errorf("a mixed pair gave %q", got)
	}
}

func TestUnknownVariables(t *testing.T) {
	config, err := load(environ(t, "VKUBELET_PLUGIN_TIMEOUT=1s", "VKUBELET_NODENAME=a", "VKUBELET_KUBECONFIG=a", "VKUBELET_PORT=1", "vkubelet_zone=a", "VKUBELET_POD_IP=::1",
		"VKUBELET_SERVICE_HOST=10.0.0.1", "VKUBELET_PORT_80_TCP_ADDR=10.0.0.1", "VKUBELET_METRICS_PORT=tcp://10.0.0.1:80", "OTHER=1"))
	if err != nil {
		t.Fatal(err)
	}
	got := config.UnknownVariables()
	want := []UnknownVariable{
		{"VKUBELET_KUBECONFIG", "KUBECONFIG"}, {"VKUBELET_NODENAME", "VKUBELET_NODE_NAME"},
		{"VKUBELET_PORT", "KUBELET_PORT"}, {"vkubelet_zone", "VKUBELET_ZONE"},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestStateDirNeedsNoOtherSetting(t *testing.T) {
	if dir, err := StateDir(stock(), map[string]string{"VKUBELET_STATE_DIR": " /state\r", "VKUBELET_PODS": "x"}); dir != "/state" || err != nil {
		t.Errorf("got %q, %v", dir, err)
	}
}

func TestOnlyHostsJoinLoadBalancers(t *testing.T) {
	for name, want := range map[string]bool{"container": false, "process": false, "cluster": true, "plugin": true, "mock": true} {
		config, _ := load(environ(t, "VKUBELET_PROVIDER="+name)) // some lack their required settings
		if _, excluded := config.NodeSettings().Labels[v1.LabelNodeExcludeBalancers]; excluded != want {
			t.Errorf("%s: excluded is %t", name, excluded)
		}
	}
}
