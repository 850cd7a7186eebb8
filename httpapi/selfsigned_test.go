package httpapi_test

import (
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vkubelet/vkubelet/httpapi"
)

func TestSelfSignedIsKeptWhileItFits(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "pki")
	synctest.Test(t, func(t *testing.T) {
		var serial string
		step := func(what, name, ip string, wantNew bool) {
			cert, err := httpapi.SelfSigned(dir, name, []net.IP{net.ParseIP(ip)})
			must(t, err)
			must(t, cert.Leaf.VerifyHostname(name))
			must(t, cert.Leaf.VerifyHostname(ip))
			if isNew := cert.Leaf.SerialNumber.String() != serial; isNew != wantNew {
				t.Errorf("%s: new certificate is %t, want %t", what, isNew, wantNew)
			}
			serial = cert.Leaf.SerialNumber.String()
		}
		step("first", "a", "127.0.0.1", true)
		step("again", "a", "127.0.0.1", false)
		step("other address", "a", "::1", true)
		step("other name", "b", "::1", true)
		must(t, os.WriteFile(filepath.Join(dir, "kubelet.key"), []byte("damaged"), 0o600))
		step("damaged", "b", "::1", true)
		time.Sleep(11 * 365 * 24 * time.Hour)
		step("expired", "b", "::1", true)
	})
	for name, want := range map[string]fs.FileMode{".": 0o700, "kubelet.key": 0o600, "kubelet.crt": 0o600} {
		info, err := os.Stat(filepath.Join(dir, name))
		must(t, err)
		if info.Mode().Perm() != want {
			t.Errorf("%s has mode %v, want %v", name, info.Mode().Perm(), want)
		}
	}
}
