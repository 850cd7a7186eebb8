//go:build linux

package image

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func auths(scope, password string) string {
	return fmt.Sprintf(`{%q: {"username": "user", "password": %q}}`, scope, password)
}

func secret(uid types.UID, auths string) *v1.Secret {
	return &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: string(uid), UID: uid}, Type: v1.SecretTypeDockerConfigJson,
		Data: map[string][]byte{v1.DockerConfigJsonKey: []byte(`{"auths": ` + auths + `}`)},
	}
}

// needPassword accepts any that starts with "good", and echoes the others as a careless server might.
func needPassword(w http.ResponseWriter, r *http.Request) bool {
	_, password, _ := r.BasicAuth()
	if strings.HasPrefix(password, "good") {
		return false
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
	http.Error(w, "denied "+password+" "+r.Header.Get("Authorization"), http.StatusUnauthorized)
	return true
}

func TestAPrivateImageNeedsAWorkingSecret(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	name := r.host + "/app"
	r.push("app", layerOf(file("f", "x")))
	r.intercept(needPassword)
	good, bad := secret("a", auths(r.host, "good")), secret("b", auths(r.host, "hunter2"))
	s.refuses(name, "", registry.ReasonPull, `pull secret "c" is not a valid`, secret("c", "hunter2"))
	s.mount("run", name, "", bad, good)

	s = openStore(t, s.dir, Options{})
	s.refuses(name, v1.PullIfNotPresent, registry.ReasonPull, "401")
	s.refuses(name, v1.PullIfNotPresent, registry.ReasonPull, "denied [redacted] Basic [redacted]", bad)
	s.refuses(name, v1.PullNever, registry.ReasonNeverPull, "not present", bad)
	s.mount("run", name, v1.PullNever, secret("copy", auths(r.host, "good")))
	s.mount("run", name, v1.PullNever, secret("a", auths(r.host, "rotated")))
	legacy := &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{v1.DockerConfigKey: []byte(auths(r.host, "good too"))}}
	s.refuses(name, v1.PullNever, registry.ReasonNeverPull, "not present", legacy)
	s.mount("run", name, v1.PullIfNotPresent, legacy)
	s.mount("run", name, v1.PullNever, legacy)
	if events := strings.Join(s.events, "\n"); strings.Contains(events, "hunter2") {
		t.Errorf("a password is in the events:\n%s", events)
	}
}

func TestNodeWideCredentials(t *testing.T) {
	dir := t.TempDir()
	config := filepath.Join(dir, "config.json")
	r, s := plainRegistry(t), newStore(t, Options{Registry: registry.Options{DockerConfig: setting.Path(config)}})
	name := r.host + "/app"
	r.push("app")
	r.intercept(needPassword)
	s.refuses(name, v1.PullAlways, registry.ReasonPull, "401")
	write := func(text string) { must(t, os.WriteFile(config, []byte(text), 0o600)) }
	write("{")
	s.refuses(name, v1.PullAlways, registry.ReasonPull, "config.json is not a valid Docker config")

	write(`{"auths": ` + auths(r.host, "good") + `}`)
	s.mount("run", name, v1.PullAlways, secret("a", auths(r.host, "good too")))
	s.refuses(name, v1.PullNever, registry.ReasonNeverPull, "not present")
	s.mount("run", name, v1.PullAlways, secret("b", auths(r.host, "wrong")))
	s.mount("run", name, v1.PullNever)

	write(fmt.Sprintf(`{"credHelpers": {%q: "test"}}`, r.host))
	s.refuses(name, v1.PullAlways, registry.ReasonPull, "docker-credential-test")
	t.Setenv("PATH", dir)
	script := fmt.Sprintf("#!/bin/sh\nread host\n[ \"$1 $host\" = 'get %s' ] && echo '{\"Username\": \"u\", \"Secret\": \"good\"}'\n", r.host)
	must(t, os.WriteFile(filepath.Join(dir, "docker-credential-test"), []byte(script), 0o700))
	s.mount("run", name, v1.PullAlways)

	r.intercept(func(w http.ResponseWriter, request *http.Request) bool {
		switch {
		case request.Header.Get("Authorization") == "Bearer issued":
			return false
		case request.URL.Path == "/token" && request.PostFormValue("refresh_token") == "identity":
			fmt.Fprint(w, `{"access_token": "issued"}`)
		default:
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token"`, r.URL))
			w.WriteHeader(http.StatusUnauthorized)
		}
		return true
	})
	write(fmt.Sprintf(`{"auths": {%q: {"identitytoken": "identity"}}}`, r.host))
	s.mount("run", name, v1.PullAlways)
}

func TestMirrors(t *testing.T) {
	origin, empty, mirror := plainRegistry(t), plainRegistry(t), plainRegistry(t)
	origin.push("both", layerOf(file("f", "origin")))
	origin.push("rare", layerOf(file("f", "origin")))
	mirror.push("cache/both", layerOf(file("f", "mirror")))
	origin.intercept(needPassword)
	s := newStore(t, Options{Registry: registry.Options{Mirrors: []setting.Mirror{
		{Registry: origin.host, URL: &url.URL{Scheme: "http", Host: empty.host}},
		{Registry: origin.host, URL: &url.URL{Scheme: "http", Host: mirror.host, Path: "/cache"}},
		{Registry: "docker.io", URL: &url.URL{Scheme: "http", Host: mirror.host, Path: "/v2/hub/"}},
	}}})
	login := secret("a", auths(origin.host, "good"))
	wantFile(t, s.mount("run", origin.host+"/both", "", login), "f", "mirror")
	if len(origin.seen("")) != 0 || len(empty.seen("/both/manifests/latest?ns=127.0.0.1")) != 1 {
		t.Errorf("the origin saw %q and the first mirror %q", origin.seen(""), empty.seen(""))
	}
	wantFile(t, s.mount("run", origin.host+"/rare", "", login), "f", "origin")
	if leaked := append(empty.seen("Basic"), mirror.seen("Basic")...); len(leaked) > 0 {
		t.Errorf("mirrors got credentials: %q", leaked)
	}
	pushed := mirror.push("hub/library/app")
	if got := s.mount("run", "app", "").ImageID; got != "docker.io/library/app@"+pushed.Digest.String() {
		t.Errorf("the image's ID is %s", got)
	}
}

// proxyTo serves the proxy, which hands every request to r whatever host it names.
func proxyTo(t *testing.T, r *testRegistry) {
	listener, err := net.Listen("tcp", proxyAddress)
	must(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method != http.MethodConnect {
			r.Config.Handler.ServeHTTP(w, request)
			return
		}
		far, err := net.Dial("tcp", r.host)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, _ := w.(http.Hijacker).Hijack()
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near) }()
		_, _ = io.Copy(near, far)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
}

func TestPrivateCAThroughAProxy(t *testing.T) {
	r := newRegistry(t, (*httptest.Server).StartTLS)
	r.push("app", layerOf(file("f", "x")))
	proxyTo(t, r)
	name := r.Certificate().DNSNames[0] + "/app"
	newStore(t, Options{}).refuses(name, "", registry.ReasonPull, "unknown authority")
	s := newStore(t, Options{Registry: registry.Options{CAs: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.Certificate().Raw})}})
	wantFile(t, s.mount("run", name, ""), "f", "x")
	if _, err := Open(s.dir, Options{Registry: registry.Options{CAs: []byte("text")}}, s.log); err == nil || !strings.Contains(err.Error(), "no PEM") {
		t.Errorf("bad CAs gave %v", err)
	}
}

func TestPlainHTTPMustBeListed(t *testing.T) {
	r := plainRegistry(t)
	r.push("app")
	proxyTo(t, r)
	for _, host := range []string{"10.1.2.3:5000", "registry.localhost", "registry.local"} {
		r.intercept(nil)
		newStore(t, Options{}).refuses(host+"/app", "", registry.ReasonPull, "HTTP response to HTTPS client")
		if seen := r.seen(""); len(seen) > 0 {
			t.Errorf("%s got plain requests: %q", host, seen)
		}
		newStore(t, Options{Registry: registry.Options{PlainHTTP: []string{host}}}).mount("run", host+"/app", "")
	}
}
