package dns

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// FuzzResolvConf checks that what a pod inherits is within the limits, and reads back as itself.
func FuzzResolvConf(f *testing.F) {
	f.Add([]byte("nameserver 10.0.0.1 # a\nsearch a. . b\r\noptions ndots:1 edns0 ndots:2\n;x"))
	f.Add([]byte("nameserver 1\nnameserver 2\nnameserver 3\nnameserver 4\nsearch " + strings.Repeat("a", 254)))
	f.Add([]byte("search .. a.."))
	options := Options{ResolvConfPath: setting.Path(filepath.Join(f.TempDir(), "resolv.conf"))}
	f.Fuzz(func(t *testing.T, content []byte) {
		inherit := func(host []byte) ([]byte, []Warning) {
			must(t, os.WriteFile(string(options.ResolvConfPath), host, 0o600))
			file, warnings, err := options.ResolvConf(&v1.Pod{Spec: v1.PodSpec{DNSPolicy: v1.DNSDefault}}, nil)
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
		options := Options{ClusterDomain: "local"}
		file, err := options.Hosts(pod, []string{"10.0.0.2"})
		if err != nil {
			return
		}
		short, err := options.Hostname(pod)
		must(t, err)
		want := "10.0.0.2\t" + short + "\n"
		if subdomain != "" {
			want = "10.0.0.2\t" + short + "." + subdomain + ".ns.svc.local\t" + short + "\n"
		}
		if string(file) != string(podspec.HostsFile(pod, nil, nil))+want || short == "" || len(short) > 63 || strings.ContainsAny(short+subdomain, " \t\r\n#") {
			t.Errorf("the host name is %q, and the file %q", short, file)
		}
	})
}
