package plugin

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

func write(t *testing.T, path string, content []byte) {
	t.Helper()
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want one with %q", err, want)
	}
}

func TestTLSWithRenewedCertificateAndToken(t *testing.T) {
	t.Parallel()
	b := unstartedBatchSystem(t)
	b.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	b.Config.ErrorLog = log.New(io.Discard, "", 0)
	b.on("/prefix/status", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
		if r.Header.Get("Authorization") != "Bearer new" || r.TLS.PeerCertificates[0].VerifyHostname("new") != nil {
			http.Error(w, r.Header.Get("Authorization"), http.StatusUnauthorized)
		}
	})
	b.StartTLS()
	dir := t.TempDir()
	opts := settingsFor(t, b.URL+"/prefix/")
	opts.Timeout = time.Minute
	opts.CertFile, opts.KeyFile, opts.TokenFile = setting.Path(dir+"/crt"), setting.Path(dir+"/key"), setting.Path(dir+"/token")
	issue := func(name string) {
		certificate, key, err := cert.GenerateSelfSignedCertKey(name, nil, nil)
		if err != nil {
			t.Fatal(err)
		}
		write(t, string(opts.CertFile), certificate)
		write(t, string(opts.KeyFile), key)
		write(t, string(opts.TokenFile), []byte(name+"\n"))
	}
	issue("stale")
	err := opts.CheckBackend(t.Context())
	wantError(t, err, "set VKUBELET_PLUGIN_CA")

	opts.ca = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: b.Certificate().Raw})
	wantError(t, opts.CheckBackend(t.Context()), "401 Unauthorized (Bearer [redacted]): check VKUBELET_PLUGIN_TOKEN_FILE")
	c, err := newClient(opts)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := c.ping(t.Context()); statusCode(err) != http.StatusUnauthorized {
		t.Errorf("with stale credentials: %v", err)
	}
	issue("new")
	if _, err := c.ping(t.Context()); err != nil {
		t.Errorf("with new credentials: %v", err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	certificate, _, err := cert.GenerateSelfSignedCertKey("authority", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	authority, token := filepath.Join(t.TempDir(), "ca"), filepath.Join(t.TempDir(), "token")
	write(t, authority, certificate)
	write(t, token, []byte("x"))
	for _, c := range []struct{ url, variable, value, want string }{
		{url: "ftp://plugin.invalid", want: "VKUBELET_PLUGIN_URL"},
		{url: "unix://two/slashes", want: "three slashes"},
		{url: "http://me:pw@plugin.invalid", want: "may hold no user"},
		{"http://plugin.invalid", "VKUBELET_PLUGIN_TOKEN_FILE", token, allowPlain},
		{"http://plugin.invalid", "VKUBELET_PLUGIN_CA", authority, "not an https address"},
		{"https://plugin.invalid", "VKUBELET_PLUGIN_CA", token, "does not contain any valid"},
		{"https://plugin.invalid", "VKUBELET_PLUGIN_CERT", authority, "VKUBELET_PLUGIN_CERT needs it"},
	} {
		s, loader := new(Settings), setting.NewLoader(map[string]string{"VKUBELET_PLUGIN_URL": c.url, c.variable: c.value})
		if _, err := loader.Declare("", s); err != nil {
			t.Fatal(err)
		}
		loader.Parse()
		s.Complete(provider.AgentSettings{}, loader)
		_, err := newClient(s)
		wantError(t, errors.Join(err, errors.New(strings.Join(loader.Mistakes(), "; "))), c.want)
	}
}

func TestLocalhostMustResolveToLoopback(t *testing.T) {
	for address, allowed := range map[string]bool{"127.0.0.1:80": true, "[::1]:80": true, "192.0.2.1:80": false} {
		if err := requireLoopback("tcp", address, nil); (err == nil) != allowed {
			t.Errorf("%s: got %v", address, err)
		}
	}
}

func TestLogsOfAPluginThatIgnoresOptions(t *testing.T) {
	b, agent := setUp(t)
	b.on("/getLogs", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
		fmt.Fprint(w, "one\ntwo\n")
		if bodyOf[logRequest](r).Opts.Follow {
			fmt.Fprint(w, "three\n")
		}
	})
	pod := startReady(agent, 1)[0]
	for want, opts := range map[string]provider.LogOptions{
		"one\ntwo\n": {TailLines: new(int64(9))},
		"two\n":      {TailLines: new(int64(1))},
		"tw":         {TailLines: new(int64(1)), LimitBytes: 2},
		"three\n":    {TailLines: new(int64(0)), Follow: true},
		"one\nt":     {LimitBytes: 5},
	} {
		if got, err := pod.Logs("main", opts); got != want || err != nil {
			t.Errorf("got %q and error %v, want %q", got, err, want)
		}
	}
	if all := strings.Join(b.received("/getLogs"), ""); !strings.Contains(all, `"Bytes":5,"LimitBytes":5`) {
		t.Errorf("no request has both limits: %s", all)
	}

	b.on("/getLogs", flood)
	_, err := pod.Logs("main", provider.LogOptions{TailLines: new(int64(1))})
	wantError(t, err, "more than 16 MiB")
	b.on("/getLogs", hang)
	_, err = pod.Logs("main", provider.LogOptions{})
	wantError(t, err, "timed out")

	ctx, cancel := context.WithCancel(t.Context())
	b.on("/getLogs", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
		cancel()
		hang(w, r, nil)
	})
	err = agent.Provider.(provider.LogReader).Logs(ctx, pod.Ref("main"), provider.LogOptions{Follow: true}, io.Discard)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("a follow that was given up ended with %v", err)
	}
}
