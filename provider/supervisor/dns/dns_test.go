package dns

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider/setting"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

func writeFile(t testing.TB, path, content string) string {
	t.Helper()
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func podWith(name string, spec v1.PodSpec) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}, Spec: spec}
}

func TestHostname(t *testing.T) {
	options, long := Options{ClusterDomain: "cluster.local"}, strings.Repeat("a", 62)
	host, _ := os.Hostname()
	for want, pod := range map[string]*v1.Pod{
		"web":                            podWith("web", v1.PodSpec{SetHostnameAsFQDN: new(true)}),
		"db":                             podWith("web", v1.PodSpec{Hostname: "db", Subdomain: "all"}),
		"web.all.shop.svc.cluster.local": podWith("web", v1.PodSpec{Subdomain: "all", SetHostnameAsFQDN: new(true)}),
		"mail.example":                   podWith("web", v1.PodSpec{Hostname: "db", Subdomain: "all", HostnameOverride: new("mail.example")}),
		long:                             podWith(long+"-cut", v1.PodSpec{}),
		host:                             podWith("web", v1.PodSpec{Hostname: "db", HostNetwork: true}),
	} {
		if got, err := options.Hostname(pod); got != want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	_, err := options.Hostname(podWith(long, v1.PodSpec{Subdomain: "all", SetHostnameAsFQDN: new(true)}))
	wantError(t, err, "too long (64 characters is the max, 89 characters requested)")
	_, err = options.Hostname(podWith("web", v1.PodSpec{Hostname: "a b"}))
	wantError(t, err, "spec.hostname")
}

func TestHosts(t *testing.T) {
	options := Options{ClusterDomain: "cluster.local"}
	pod := podWith("web", v1.PodSpec{Subdomain: "all", HostAliases: []v1.HostAlias{{IP: "192.0.2.1", Hostnames: []string{"a", "b"}}}})
	const aliases = "\n# Entries added by HostAliases.\n192.0.2.1\ta\tb\n"
	got, err := options.Hosts(pod, []string{"10.0.0.2", "fd00::2"})
	must(t, err)
	want := "fe00::2\tip6-allrouters\n10.0.0.2\tweb.all.shop.svc.cluster.local\tweb\nfd00::2\tweb.all.shop.svc.cluster.local\tweb\n" + aliases
	if !strings.HasPrefix(string(got), "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n") || !strings.HasSuffix(string(got), want) {
		t.Errorf("got:\n%s", got)
	}

	pod.Spec.HostNetwork = true
	got, err = options.Hosts(pod, []string{"10.0.0.2"})
	must(t, err)
	ofHost, _ := os.ReadFile("/etc/hosts")
	if diff := cmp.Diff("# Kubernetes-managed hosts file (host network).\n"+string(ofHost)+aliases, string(got)); diff != "" {
		t.Error(diff)
	}
}

func TestResolvConf(t *testing.T) {
	const (
		ofHost    = "search lan cluster.local\nnameserver 192.0.2.1\nnameserver 192.0.2.2\noptions edns0 ndots:2\n"
		search    = "search shop.svc.cluster.local svc.cluster.local cluster.local lan"
		ofCluster = search + "\nnameserver 10.96.0.10\noptions ndots:5\n"
	)
	path := writeFile(t, filepath.Join(t.TempDir(), "resolv.conf"), "# nameserver 192.0.2.9\nsearch old\nsearch lan. . cluster.local\n"+
		"nameserver 192.0.2.1 # near\nnameserver 192.0.2.2\noptions ndots:1 edns0\noptions ndots:2")
	var many []string
	for i := range 40 {
		many = append(many, fmt.Sprint("d", i))
	}
	var wide []string
	for i := range 9 {
		wide = append(wide, fmt.Sprint(strings.Repeat("w", 250), i))
	}
	found := []string{"10.96.0.10"}
	for name, c := range map[string]struct {
		spec            v1.PodSpec
		found, override []string
		want, warning   string
	}{
		"cluster first":             {spec: v1.PodSpec{DNSPolicy: v1.DNSClusterFirst}, found: found, want: ofCluster},
		"configured server":         {found: []string{"10.0.0.1"}, override: found, want: ofCluster},
		"no cluster DNS":            {want: ofHost, warning: "MissingClusterDNS"},
		"default":                   {spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}, found: found, want: ofHost},
		"host network":              {spec: v1.PodSpec{DNSPolicy: v1.DNSClusterFirst, HostNetwork: true}, found: found, want: ofHost},
		"host network, cluster DNS": {spec: v1.PodSpec{DNSPolicy: v1.DNSClusterFirstWithHostNet, HostNetwork: true}, found: found, want: ofCluster},
		"merged": {
			spec: v1.PodSpec{DNSConfig: &v1.PodDNSConfig{
				Nameservers: []string{"10.96.0.10", "192.0.2.7"}, Searches: []string{"lan", "extra"},
				Options: []v1.PodDNSConfigOption{{Name: "ndots", Value: new("1")}, {Name: "rotate"}},
			}},
			found: found, want: search + " extra\nnameserver 10.96.0.10\nnameserver 192.0.2.7\noptions ndots:1 rotate\n",
		},
		"too many servers": {
			spec: v1.PodSpec{DNSPolicy: v1.DNSDefault, DNSConfig: &v1.PodDNSConfig{Nameservers: []string{"192.0.2.3", "192.0.2.4"}}},
			want: strings.Replace(ofHost, "options", "nameserver 192.0.2.3\noptions", 1), warning: "DNSConfigForming",
		},
		"too many searches": {
			spec: v1.PodSpec{DNSPolicy: v1.DNSNone, DNSConfig: &v1.PodDNSConfig{Searches: many}},
			want: "search " + strings.Join(many[:32], " ") + "\n", warning: "DNSConfigForming",
		},
		"too long a search line": {
			spec: v1.PodSpec{DNSPolicy: v1.DNSNone, DNSConfig: &v1.PodDNSConfig{Searches: wide}},
			want: "search " + strings.Join(wide[:8], " ") + "\n", warning: "DNSConfigForming",
		},
	} {
		t.Run(name, func(t *testing.T) {
			options := Options{ClusterDomain: "cluster.local", ResolvConfPath: setting.Path(path), ClusterDNS: c.override}
			got, warnings, err := options.ResolvConf(podWith("web", c.spec), c.found)
			must(t, err)
			if diff := cmp.Diff(c.want, string(got)); diff != "" {
				t.Error(diff)
			}
			var reasons []string
			for _, warning := range warnings {
				reasons = append(reasons, warning.Reason)
			}
			if strings.Join(reasons, ",") != c.warning {
				t.Errorf("got warnings %v, want %q", warnings, c.warning)
			}
		})
	}
	_, _, err := Options{ResolvConfPath: setting.Path(path + ".gone")}.ResolvConf(podWith("web", v1.PodSpec{}), found)
	wantError(t, err, path+".gone")
}

func TestTheResolverStubIsLookedBehind(t *testing.T) {
	dir := t.TempDir()
	upstream := writeFile(t, filepath.Join(dir, "upstream"), "nameserver 192.0.2.1\n")
	for system, want := range map[string]string{"127.0.0.53": "192.0.2.1", "192.0.2.2": "192.0.2.2"} {
		conf, err := Options{}.hostResolvConf(writeFile(t, filepath.Join(dir, "system"), "nameserver "+system), upstream)
		if err != nil || !cmp.Equal(conf.servers, []string{want}) {
			t.Errorf("with %s: got %v, %v; want %s", system, conf.servers, err, want)
		}
	}
}
