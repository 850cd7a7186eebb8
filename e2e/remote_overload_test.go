package e2e

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path"
	"slices"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// overloadable stands before the remote API server.
type overloadable struct {
	// fault, while it is set, answers every new request.
	fault atomic.Pointer[http.HandlerFunc]
	// lists counts the requests for all objects of a kind, be they lists or watches that begin with one.
	lists atomic.Int32
}

func interpose(t *testing.T, r *harness.Remote) *overloadable {
	t.Helper()
	target, err := url.Parse(r.Config.Host)
	expect.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.FlushInterval, proxy.ErrorLog = -1, log.New(io.Discard, "", 0)
	proxy.Transport, err = rest.TransportFor(rest.AnonymousClientConfig(r.Config))
	expect.NoError(t, err)

	o := &overloadable{}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		query := request.URL.Query()
		collection := slices.Contains([]string{"pods", "nodes", "namespaces", "secrets", "configmaps", "events"}, path.Base(request.URL.Path))
		if collection && request.Method == http.MethodGet && (!query.Has("watch") || query.Has("sendInitialEvents")) {
			o.lists.Add(1)
		}
		if fault := o.fault.Load(); fault != nil {
			(*fault)(w, request)
		} else {
			proxy.ServeHTTP(w, request)
		}
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	r.Config.Host, r.Config.CAData = server.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	return o
}

func TestRemoteOverloadCausesNoRelist(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]http.HandlerFunc{
		"429": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		},
		"slow": func(_ http.ResponseWriter, request *http.Request) { <-request.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := harness.StartRemote(t)
			server := interpose(t, r)
			n := r.StartHome()
			ending := n.Run(n.Pod("ending", "await done; exit 8"))
			lists := server.lists.Load()

			server.fault.Store(&fault)
			defer server.fault.Store(nil)
			n.AwaitNode("be cut off", cutOff)
			n.Release("done")
			r.AwaitTwin(t, ending, "finish", harness.Finished)
			bound := n.Create(n.Pod("bound", "true"))
			n.Await(bound, "say why it waits", harness.Waiting("RemoteUnreachable"))

			server.fault.Store(nil)
			expect.Equal(t, "an exit meanwhile", endingOf(n.Await(ending, "finish", harness.Finished)), "Error 8")
			expect.Equal(t, "a pod that came meanwhile", n.Await(bound, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
			expect.Equal(t, "further lists", server.lists.Load()-lists, 0)
		})
	}
}
