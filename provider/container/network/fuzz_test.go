//go:build linux

package network

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// FuzzResolvConf checks that what a pod inherits is within the limits, and reads back as itself.
func FuzzResolvConf(f *testing.F) {
	f.Add([]byte("nameserver 10.0.0.1 # a\nsearch a. . b\r\noptions ndots:1 edns0 ndots:2\n;x"))
	f.Add([]byte("nameserver 1\nnameserver 2\nnameserver 3\nnameserver 4\nsearch " + strings.Repeat("a", 254)))
	f.Add([]byte("search .. a.."))
	dns := DNS{ResolvConfPath: filepath.Join(f.TempDir(), "resolv.conf")}
	f.Fuzz(func(t *testing.T, content []byte) {
		inherit := func(host []byte) ([]byte, []Warning) {
			must(t, os.WriteFile(dns.ResolvConfPath, host, 0o600))
			file, warnings, err := dns.ResolvConf(&v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}}, nil)
			must(t, err)
			return file, warnings
		}
		first, _ := inherit(content)
		if second, warnings := inherit(first); !bytes.Equal(first, second) || len(warnings) > 0 || bytes.Count(first, []byte("\n")) > maxNameservers+2 {
			t.Errorf("%q gives %q, and that %q with %v", content, first, second, warnings)
		}
	})
}

// FuzzHosts checks that no name adds a line or a field to the hosts file.
func FuzzHosts(f *testing.F) {
	f.Add("web", "", "sub")
	f.Add(strings.Repeat("a", 62)+".b", "", "")
	f.Add("web", "a\n10.0.0.9 other", "")
	f.Fuzz(func(t *testing.T, name, hostname, subdomain string) {
		pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Spec: v1.PodSpec{Hostname: hostname, Subdomain: subdomain}}
		dns := DNS{ClusterDomain: "local"}
		file, err := dns.Hosts(pod, []string{"10.0.0.2"})
		if err != nil {
			return
		}
		short, err := dns.Hostname(pod)
		must(t, err)
		want := "10.0.0.2\t" + short + "\n"
		if subdomain != "" {
			want = "10.0.0.2\t" + short + "." + subdomain + ".ns.svc.local\t" + short + "\n"
		}
		if string(file) != podNetworkHeader+want || short == "" || len(short) > 63 || strings.ContainsAny(short+subdomain, " \t\r\n#") {
			t.Errorf("the host name is %q, and the file %q", short, file)
		}
	})
}

// FuzzClusterConfig checks that a configuration that is accepted can be used once it is recorded. No plugin is run.
func FuzzClusterConfig(f *testing.F) {
	f.Add([]byte(`{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"a","ipam":{"type":"a"}}]}`), true)
	f.Add([]byte(`{"cniVersion":"0.4.0","name":"n","type":"a"}`), false)
	f.Add([]byte(`{"name":"../n","plugins":[]}`), true)
	f.Add([]byte(`null`), false)
	f.Add([]byte(`{"name":"n","plugins":[null]}`), true)
	bin := f.TempDir()
	must(f, os.WriteFile(filepath.Join(bin, "a"), nil, 0o600))
	f.Fuzz(func(t *testing.T, content []byte, isList bool) {
		options, name := Options{BinDirs: []string{bin}, ConfDir: t.TempDir()}, "10.conf"
		if isList {
			name += "list"
		}
		must(t, os.WriteFile(filepath.Join(options.ConfDir, name), content, 0o600))
		conf, err := options.clusterConfig()
		if err != nil {
			if !strings.Contains(err.Error(), name) {
				t.Errorf("the error names no file: %v", err)
			}
			return
		}
		list, err := conf.list()
		if err != nil || list.Name != conf.Name || len(list.Plugins) == 0 || len(list.Plugins) != len(conf.Plugins) || options.findPluginsOf(list) != nil {
			t.Errorf("%q was accepted, and then gives %+v, %v", content, list, err)
		}
	})
}
