package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

// simulation is both clusters as one pod sees them. It drives the real provider one step at a
// time, with requests and answers that get lost, a watch that lags, outages and restarts.
type simulation struct {
	t      *testing.T
	random *rand.Rand
	c      *cluster

	// home is the pod on the home API server, and cachedHome the agent's copy, which may be behind.
	home, cachedHome *v1.Pod
	stopping         bool

	remote   *v1.Pod
	version  int
	unsent   []simulatedChange
	released sets.Set[types.UID]
}

type simulatedChange struct {
	pod    *v1.Pod
	change remoteapi.Change
}

type unchangingInputs struct{ echoInputs }

func (unchangingInputs) FilesVersion() uint64 { return 0 }

var errLost = errors.New("lost on the way")

func (s *simulation) oneIn(n int) bool { return s.random.IntN(n) == 0 }

// write changes the remote pod, if there is one.
func (s *simulation) write(change remoteapi.Change, edit func(*v1.Pod)) {
	if s.remote == nil {
		return
	}
	s.version++
	s.remote = s.remote.DeepCopy()
	s.remote.ResourceVersion = strconv.Itoa(s.version)
	edit(s.remote)
	s.unsent = append(s.unsent, simulatedChange{s.remote, change})
	if change == remoteapi.Deleted {
		s.remote = nil
	}
}

func (s *simulation) runs() bool {
	return s.remote != nil && !isGated(s.remote) && !provider.IsTerminal(s.remote.Status.Phase)
}

// serve is the remote API server.
func (s *simulation) serve(method string, body []byte) (answer runtime.Object, failure *apierrors.StatusError) {
	switch {
	case method == http.MethodPost && s.remote != nil:
		return nil, apierrors.NewAlreadyExists(v1.Resource("pods"), s.remote.Name)
	case method == http.MethodPost:
		s.remote = &v1.Pod{}
		equal(s.t, nil, runtime.DecodeInto(scheme.Codecs.UniversalDeserializer(), body, s.remote))
		s.write(remoteapi.Written, func(pod *v1.Pod) { pod.UID = types.UID("remote-" + pod.ResourceVersion) })
	case s.remote == nil:
		return nil, apierrors.NewNotFound(v1.Resource("pods"), "")
	case method == http.MethodGet:
	case !strings.Contains(string(body), string(s.remote.UID)):
		return nil, apierrors.NewConflict(v1.Resource("pods"), s.remote.Name, errors.New("the UID differs"))
	case method == http.MethodPatch:
		s.write(remoteapi.Written, func(pod *v1.Pod) { pod.Spec.SchedulingGates = nil })
		s.released.Insert(s.remote.UID)
	case s.runs():
		s.write(remoteapi.Written, func(pod *v1.Pod) {
			pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Unix(1, 0)), new(int64(30))
		})
	default:
		s.write(remoteapi.Deleted, func(*v1.Pod) {})
		return &v1.Pod{}, nil
	}
	return s.remote, nil
}

func (s *simulation) RoundTrip(request *http.Request) (*http.Response, error) {
	response := httptest.NewRecorder()
	if s.oneIn(8) {
		http.NotFound(response, request) // as from a proxy that has lost its backend
		return response.Result(), nil
	}
	var body []byte
	if request.Body != nil {
		body, _ = io.ReadAll(request.Body)
	}
	answer, failure := s.serve(request.Method, body)
	if s.oneIn(4) {
		return nil, errLost
	}
	response.Header().Set("Content-Type", runtime.ContentTypeJSON)
	if failure != nil {
		failure.ErrStatus.APIVersion, failure.ErrStatus.Kind = "v1", "Status"
		response.WriteHeader(int(failure.ErrStatus.Code))
		answer = &failure.ErrStatus
	}
	err := json.NewEncoder(response).Encode(answer)
	return response.Result(), err
}

// Swap implements provider.Journal.
func (s *simulation) Swap(_ context.Context, _ *v1.Pod, old, next provider.Submission) (provider.Submission, error) {
	if s.oneIn(8) {
		return provider.Submission{}, errLost
	}
	if provider.SubmissionOf(s.home) == old {
		s.home = s.home.DeepCopy()
		s.home.Status.Conditions = []v1.PodCondition{{Type: provider.SubmittedCondition, Reason: string(next.Stage), Message: next.Detail}}
	}
	if s.oneIn(8) {
		return provider.Submission{}, errLost
	}
	return provider.SubmissionOf(s.home), nil
}

func (s *simulation) restart() {
	s.c = testCluster(s.t, "")
	s.c.host.Journal = s
	client, err := remoteapi.NewClient(&rest.Config{WrapTransport: func(http.RoundTripper) http.RoundTripper { return s }})
	equal(s.t, nil, err)
	s.c.client = client
}

func (s *simulation) connect() {
	conn := connectionWith(s.t, secretKind, &mirrorObject{ObjectMeta: metav1.ObjectMeta{Namespace: testOwner().Namespace(s.home.Namespace)}})
	conn.pods = &remoteapi.Cache[*v1.Pod]{Store: cache.NewStore(cache.MetaNamespaceKeyFunc)}
	s.unsent = nil
	if s.remote != nil {
		s.deliver(conn, simulatedChange{s.remote, remoteapi.Listed})
	}
	s.c.useIfReadyLocked(conn)
}

func (s *simulation) deliver(conn *connection, next simulatedChange) {
	store := conn.pods.Store.Add
	if next.change == remoteapi.Deleted {
		store = conn.pods.Store.Delete
	}
	equal(s.t, nil, store(next.pod))
	s.c.observePodLocked(next.pod, next.change)
}

// callProvider does what the agent would.
func (s *simulation) callProvider() {
	if !s.stopping {
		_, _ = s.c.Sync(s.t.Context(), s.cachedHome, unchangingInputs{})
	} else if status, _ := s.c.Stop(s.t.Context(), s.home, time.Now().Add(time.Minute)); status.Finished() && s.oneIn(2) {
		_ = s.c.Remove(s.t.Context(), s.home.UID)
	}
}

func (s *simulation) step() {
	switch n, conn := s.random.IntN(100), s.c.conn; {
	case n < 20:
		s.callProvider()
	case n < 60 && conn == nil:
		if s.oneIn(2) {
			s.connect()
		}
	case n < 50:
		_ = s.c.syncKey(s.t.Context(), conn, queueKey{pod: s.home.UID})
	case n < 60 && len(s.unsent) > 0:
		s.deliver(conn, s.unsent[0])
		s.unsent = s.unsent[1:]
	case n < 75:
	case n < 77:
		s.cachedHome = s.home
	case n < 80 && s.runs():
		s.write(remoteapi.Written, func(pod *v1.Pod) { pod.Status.Phase = v1.PodSucceeded })
	case n < 88:
		s.write(remoteapi.Deleted, func(*v1.Pod) {})
	case n < 93:
		s.c.markUnreachable(errLost)
	case n < 98:
		s.restart()
	default:
		s.stopping = true
	}
}

func TestPodNeverRunsTwiceNorMovesBackNorEndsWhileItRuns(t *testing.T) {
	reached := sets.New[podState]()
	for seed := range uint64(1000) {
		home := homePod(t, "containers: [{name: main}]")
		s := &simulation{random: rand.New(rand.NewPCG(seed, 0)), home: home, cachedHome: home, released: sets.New[types.UID]()}
		passed := t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s.t = t
			s.restart()
			states := map[*trackedPod]podState{}
			for step := range 80 {
				s.step()
				if s.released.Len() > 1 {
					t.Fatalf("step %d: the pod was released as %v", step, sets.List(s.released))
				}
				p := s.c.pods[home.UID]
				switch {
				case p == nil:
					continue
				case p.state < states[p]:
					t.Fatalf("step %d: the pod went back from state %d to %d", step, states[p], p.state)
				case p.ended() && s.runs():
					t.Fatalf("step %d: the pod is in state %d while it runs", step, p.state)
				}
				states[p] = p.state
				reached.Insert(p.state)
			}
		})
		if !passed {
			return
		}
	}
	equal(t, int(podRemoving)+1, reached.Len())
}
