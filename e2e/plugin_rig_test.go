package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// pluginRig is a node whose agent reaches the example plugin through a recording proxy.
// The example ignores a second /create, so only the proxy's count can show one.
type pluginRig struct {
	*harness.Node
	link    *harness.Proxy
	forward http.Handler

	mu       sync.Mutex
	creates  map[types.UID]int
	onCreate createFault
}

// createFault stands in for /create. deliver hands the request to the plugin, and drops the reply.
type createFault func(w http.ResponseWriter, r *http.Request, deliver func())

// newPluginRig does not start the agent.
func newPluginRig(t *testing.T, example string) *pluginRig {
	t.Helper()
	rig := &pluginRig{creates: map[types.UID]int{}}
	rig.forward = httputil.NewSingleHostReverseProxy(startExamplePlugin(t, example))
	server := httptest.NewServer(rig)
	t.Cleanup(server.Close)
	rig.link = harness.NewProxy(t, server.Listener.Addr().String())
	rig.Node = harness.NewNode(t,
		"VKUBELET_PROVIDER=plugin", "VKUBELET_PLUGIN_URL=http://"+rig.link.Address, "VKUBELET_PLUGIN_POLL_PERIOD=200ms")
	t.Cleanup(rig.link.Restore)
	return rig
}

func startExamplePlugin(t *testing.T, example string) (address *url.URL) {
	t.Helper()
	dir := t.TempDir()
	cmd, log := exec.Command(example, "-listen", "127.0.0.1:0"), filepath.Join(dir, "log")
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + dir}
	process, err := child.Start(cmd, log)
	expect.NoError(t, err)
	t.Cleanup(func() {
		process.Stop(expect.Patience)
		expect.Equal(t, "the plugin's exit code", process.ExitCode(), 0)
	})
	expect.NoError(t, process.Await(t.Context(), func(context.Context) error {
		text, err := os.ReadFile(log)
		line, _, whole := strings.Cut(string(text), "\n")
		if !whole {
			return errors.Join(err, errors.New("no address yet"))
		}
		address, err = url.Parse(line)
		return err
	}))
	return address
}

func (rig *pluginRig) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path != "/create" {
		rig.forward.ServeHTTP(w, r)
		return
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	if fault := rig.record(body); fault != nil {
		fault(w, r, func() { rig.forward.ServeHTTP(httptest.NewRecorder(), r.WithContext(rig.T.Context())) })
		return
	}
	rig.forward.ServeHTTP(w, r)
}

func (rig *pluginRig) record(body []byte) (fault createFault) {
	var request struct{ Pod v1.Pod }
	if err := json.Unmarshal(body, &request); err != nil {
		rig.T.Errorf("the body of /create: %v", err)
	}
	rig.mu.Lock()
	defer rig.mu.Unlock()
	rig.creates[request.Pod.UID]++
	fault, rig.onCreate = rig.onCreate, nil
	return fault
}

func (rig *pluginRig) faultNextCreate(fault createFault) {
	rig.mu.Lock()
	defer rig.mu.Unlock()
	rig.onCreate = fault
}

// loseReply lets the job start, and keeps the agent waiting until it hangs up.
func loseReply(_ http.ResponseWriter, r *http.Request, deliver func()) {
	deliver()
	<-r.Context().Done()
}

func (rig *pluginRig) wantCreates(pod *v1.Pod, want int) {
	rig.T.Helper()
	rig.mu.Lock()
	defer rig.mu.Unlock()
	expect.Equal(rig.T, "calls of /create for pod "+pod.Name, rig.creates[pod.UID], want)
}

// withEnv applies to the agent's next run.
func (rig *pluginRig) withEnv(env ...string) { rig.Env = slices.Concat(rig.Env, env) }
