package join

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/cluster-bootstrap/token/jws"

	"github.com/vkubelet/vkubelet/kube"
)

const tokenID, tokenSecret = "abcdef", "0123456789abcdef"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func selfSigned(t *testing.T, name string) (certPEM, keyPEM []byte) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	cert, err := certutil.NewSelfSignedCACert(certutil.Config{CommonName: name}, key)
	must(t, err)
	certPEM, err = certutil.EncodeCertificates(cert)
	must(t, err)
	keyPEM, err = keyutil.MarshalPrivateKeyToPEM(key)
	must(t, err)
	return certPEM, keyPEM
}

func TestTokenGoesOnlyToAPinnedServer(t *testing.T) {
	other, _ := selfSigned(t, "other")
	for name, c := range map[string]struct {
		status int
		signer string
		// The server publishes its own authority, after the other one if both is set.
		both, pinOther bool
		want           string
	}{
		"all is well":              {signer: tokenSecret, want: "does not accept the token"},
		"a bundle":                 {signer: tokenSecret, both: true, want: "does not accept the token"},
		"wrong hash":               {signer: tokenSecret, pinOther: true, want: "does not match the authority"},
		"pinned one is not in use": {signer: tokenSecret, both: true, pinOther: true, want: "unknown authority"},
		"unsigned":                 {want: "not signed for the token with ID abcdef"},
		"signed by another":        {signer: "fedcba9876543210", want: "does not match the token"},
		"no anonymous access":      {status: http.StatusUnauthorized, want: "anonymous access off"},
		"no cluster-info":          {status: http.StatusNotFound, want: "does not publish"},
	} {
		t.Run(name, func(t *testing.T) {
			var sent atomic.Bool
			info := v1.ConfigMap{Data: map[string]string{}}
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch {
				case r.Header.Get("Authorization") != "":
					sent.Store(true)
					w.WriteHeader(http.StatusUnauthorized)
				case c.status != 0:
					w.WriteHeader(c.status)
				default:
					w.Header().Set("Content-Type", "application/json")
					_ = json.NewEncoder(w).Encode(&info)
				}
			}))
			server.StartTLS()
			defer server.Close()
			published, err := certutil.EncodeCertificates(server.Certificate())
			must(t, err)
			settings := Settings{Dir: t.TempDir(), Server: server.URL, Token: tokenID + "." + tokenSecret, CAHashes: hashes(published)}
			if c.pinOther {
				settings.CAHashes = hashes(other)
			}
			if c.both {
				published = []byte(string(other) + string(published))
			}
			content, err := kube.Cluster{Server: server.URL, CA: published}.Kubeconfig(nil, nil)
			must(t, err)
			info.Data["kubeconfig"] = string(content)
			if c.signer != "" {
				info.Data["jws-kubeconfig-"+tokenID], err = jws.ComputeDetachedSignature(string(content), tokenID, c.signer)
				must(t, err)
			}

			err = settings.Check(t.Context(), kube.ClientOptions{})
			if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), tokenSecret) {
				t.Errorf("got %v, want %q and no token", err, c.want)
			}
			if want := c.want == "does not accept the token"; sent.Load() != want {
				t.Errorf("token sent: %t, want %t", sent.Load(), want)
			}
		})
	}
}

func TestEarlierJoinIsUsedWhileItFits(t *testing.T) {
	ca, _ := selfSigned(t, "ca")
	otherCA, _ := selfSigned(t, "other")
	write := func(path string, ca []byte) string {
		content, err := kube.Cluster{Server: "https://127.0.0.1:1", CA: ca}.Kubeconfig(selfSigned(t, "system:node:edge"))
		must(t, err)
		must(t, os.WriteFile(path, content, 0o600))
		return path
	}
	dir, damaged := t.TempDir(), t.TempDir()
	write((&Settings{Dir: dir}).kubeconfig(), ca)
	must(t, os.WriteFile((&Settings{Dir: damaged}).kubeconfig(), []byte("{"), 0o600))

	const used, afresh = "https://127.0.0.1:1", ""
	for name, c := range map[string]struct {
		change func(*Settings)
		want   string // the server of the credentials, or the variables to correct
	}{
		"nothing set":         {func(*Settings) {}, used},
		"stale token":         {func(s *Settings) { s.Token, s.CAHashes = "x", hashes(ca) }, used},
		"file removed":        {func(s *Settings) { s.BootstrapKubeconfig = filepath.Join(dir, "none") }, used},
		"file left":           {func(s *Settings) { s.BootstrapKubeconfig = write(filepath.Join(dir, "same"), ca) }, used},
		"new address":         {func(s *Settings) { s.Server = "https://127.0.0.1:2" }, "https://127.0.0.1:2"},
		"file of another":     {func(s *Settings) { s.BootstrapKubeconfig = write(filepath.Join(dir, "other"), otherCA) }, afresh},
		"new hash":            {func(s *Settings) { s.CAHashes = hashes(otherCA) }, hashVar},
		"new hash and token":  {func(s *Settings) { s.CAHashes, s.Token, s.Server = hashes(otherCA), "x", used }, afresh},
		"new name":            {func(s *Settings) { s.NodeName = "other" }, "VKUBELET_NODE_NAME"},
		"new name and token":  {func(s *Settings) { s.NodeName, s.Token = "other", "x" }, afresh},
		"damaged":             {func(s *Settings) { s.Dir = damaged }, "VKUBELET_STATE_DIR"},
		"damaged, with token": {func(s *Settings) { s.Dir, s.Token = damaged, "x" }, serverVar + hashVar},
	} {
		settings := &Settings{Dir: dir, NodeName: "edge"}
		c.change(settings)
		creds, problems := settings.Load()
		var got string
		if creds != nil {
			got = creds.Server
		}
		for _, problem := range problems {
			got += problem.Variable
		}
		if got != c.want {
			t.Errorf("%s: got %q (%v), want %q", name, got, problems, c.want)
		}
	}
}

func TestBackdatedCertificateIsNotRenewedAtOnce(t *testing.T) {
	now := time.Now()
	cert := &x509.Certificate{NotBefore: now.Add(-time.Hour), NotAfter: now.Add(100 * time.Second)}
	if after := renewalTime(cert, now).Sub(now); after < 70*time.Second || after > 90*time.Second {
		t.Errorf("renewed after %s of 100s", after)
	}
}

func TestRequestsInARowSlowDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p csrThrottle
		requests := 0
		for start := time.Now(); time.Since(start) < time.Hour; requests++ {
			p.wait(t.Context())
			p.answered()
		}
		if requests > 25 {
			t.Errorf("%d requests in an hour", requests)
		}
		time.Sleep(time.Hour)
		if p.answered(); time.Until(p.next) != firstPause {
			t.Errorf("after a quiet hour the pause is %s", time.Until(p.next))
		}
	})
}
