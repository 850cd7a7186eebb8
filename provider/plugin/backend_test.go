package plugin

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

const (
	running = `{"running":{}}`
	exit0   = `{"terminated":{"exitCode":0}}`
	exit3   = `{"terminated":{"exitCode":3}}`
)

// batchSystem is a plugin that runs nothing. Like the Slurm plugin it has no duplicate
// check, gives a blank entry for a pod that it does not know, and cannot delete one.
type batchSystem struct {
	*httptest.Server

	mu      sync.Mutex
	states  map[types.UID]string
	creates map[types.UID]int
	bodies  map[string][]string
	quirks  map[string]quirk
}

// quirk stands in for a path's handler, which it is given as usual.
type quirk func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc)

func unstartedBatchSystem(t *testing.T) *batchSystem {
	b := &batchSystem{states: map[types.UID]string{}, creates: map[types.UID]int{}, bodies: map[string][]string{}, quirks: map[string]quirk{}}
	b.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		b.mu.Lock()
		b.bodies[r.URL.Path] = append(b.bodies[r.URL.Path], string(body))
		quirk := b.quirks[r.URL.Path]
		b.mu.Unlock()
		if quirk != nil {
			quirk(w, r, b.serve)
		} else {
			b.serve(w, r)
		}
	}))
	t.Cleanup(func() { b.Close() })
	return b
}

func newBatchSystem(t *testing.T) *batchSystem {
	b := unstartedBatchSystem(t)
	b.Start()
	return b
}

func bodyOf[T any](r *http.Request) (message T) {
	body, _ := r.GetBody()
	_ = json.NewDecoder(body).Decode(&message)
	return message
}

func (b *batchSystem) serve(w http.ResponseWriter, r *http.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch r.Method + " " + r.URL.Path {
	case "POST /create":
		uid := bodyOf[createRequest](r).Pod.UID
		b.states[uid] = running
		b.creates[uid]++
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, `{"PodUID":%q,"PodJID":"42"}`, uid)
	case "POST /delete":
		uid := bodyOf[v1.Pod](r).UID
		if b.states[uid] == "" {
			panic(http.ErrAbortHandler)
		}
		delete(b.states, uid)
	case "GET /status":
		fmt.Fprint(w, b.statusOf(bodyOf[[]v1.Pod](r)))
	default:
		http.NotFound(w, r)
	}
}

func (b *batchSystem) statusOf(pods []v1.Pod) string {
	var entries []string
	for _, pod := range pods {
		state := b.states[pod.UID]
		if state == "" {
			state = "{}"
		}
		entries = append(entries, fmt.Sprintf(`{"UID":%q,"JID":"","containers":[{"name":"main","state":%s}]}`, pod.UID, state))
	}
	return "[" + strings.Join(entries, ",") + "]"
}

// on sets a path's quirk, or with nil removes it.
func (b *batchSystem) on(path string, q quirk) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.quirks[path] = q
}

// set gives the pod's container a state. With an empty one the job is forgotten.
func (b *batchSystem) set(pod *providertest.Pod, state string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.states[pod.Spec.UID] = state
}

func (b *batchSystem) has(pod *providertest.Pod) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.states[pod.Spec.UID] != ""
}

func (b *batchSystem) received(path string) []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.bodies[path])
}

func (b *batchSystem) wantJobs(t *testing.T, pod *providertest.Pod, want int) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if got := b.creates[pod.Spec.UID]; got != want {
		t.Errorf("the pod was submitted %d times, want %d", got, want)
	}
}

// awaitPolls waits for more requests to /status.
func (b *batchSystem) awaitPolls(t *testing.T, count int) {
	t.Helper()
	count += len(b.received("/status"))
	eventually(t, "more polls", func() bool { return len(b.received("/status")) >= count })
}

func answer(code int, text string) quirk {
	return func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
		w.WriteHeader(code)
		fmt.Fprint(w, text)
	}
}

// after does the usual work, and then answers in another way.
func after(q quirk) quirk {
	return func(w http.ResponseWriter, r *http.Request, usual http.HandlerFunc) {
		usual(httptest.NewRecorder(), r)
		q(w, r, nil)
	}
}

func hangUp(http.ResponseWriter, *http.Request, http.HandlerFunc) { panic(http.ErrAbortHandler) }

func hang(_ http.ResponseWriter, r *http.Request, _ http.HandlerFunc) { <-r.Context().Done() }

func flood(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
	for spaces := bytes.Repeat([]byte(" "), 1<<16); ; {
		if _, err := w.Write(spaces); err != nil {
			return
		}
	}
}

func settingsFor(t *testing.T, address string) *Settings {
	t.Helper()
	parsed, err := url.Parse(address)
	if err != nil {
		t.Fatal(err)
	}
	return &Settings{URL: Address{*parsed}, PollPeriod: 30 * time.Millisecond, Timeout: time.Second, settle: 300 * time.Millisecond}
}

func setUp(t *testing.T) (*batchSystem, *providertest.Agent) { return setUpAs(t, Portable) }

func setUpAs(t *testing.T, d Dialect) (*batchSystem, *providertest.Agent) {
	t.Parallel()
	b := newBatchSystem(t)
	opts := settingsFor(t, b.URL)
	opts.Dialect = d
	return b, providertest.NewAgent(t, opts.Open)
}

func newPod() *v1.Pod {
	return providertest.NewPod("pod", v1.RestartPolicyNever, providertest.Shell("main", "busybox", "work"))
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(30 * time.Second); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func awaitWaiting(pod *providertest.Pod, reason string) *v1.ContainerStateWaiting {
	return pod.Await("waiting with "+reason, func(s provider.Status) bool {
		waiting := s.Containers[0].State.Waiting
		return waiting != nil && waiting.Reason == reason
	}).Containers[0].State.Waiting
}

func eventsOf(agent *providertest.Agent, reason string) []provider.Event {
	return slices.DeleteFunc(slices.Clone(agent.Events()), func(e provider.Event) bool { return e.Reason != reason })
}

func awaitJournal(t *testing.T, agent *providertest.Agent, pod *providertest.Pod, stage provider.SubmissionStage) {
	t.Helper()
	eventually(t, "the journal to say "+string(stage), func() bool { return agent.Journal.Of(pod.Spec.UID).Stage == stage })
}
