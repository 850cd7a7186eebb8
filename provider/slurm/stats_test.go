package slurm

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/slurm/link"
)

func TestNodeCountsWhatItsPodsUseOnce(t *testing.T) {
	pod := func(uid string, startedAt int64, cpu time.Duration) stats.PodStats {
		return stats.PodStats{
			PodRef: stats.PodReference{UID: uid}, StartTime: metav1.Unix(startedAt, 0),
			CPU: &stats.CPUStats{UsageCoreNanoSeconds: new(uint64(cpu))}, Memory: &stats.MemoryStats{WorkingSetBytes: new(uint64(100))},
		}
	}
	var usage nodeUsage
	for i, round := range []struct {
		what   string
		pods   []stats.PodStats
		cpu    time.Duration
		memory uint64
	}{
		{"no pod", nil, 0, 1},
		{"an adopted pod and a new one", []stats.PodStats{pod("old", 1, time.Hour), pod("new", 11, time.Second)}, time.Second, 200},
		{"one left out", []stats.PodStats{pod("old", 1, time.Hour+time.Second)}, 2 * time.Second, 100},
		{"the other, after an older answer", []stats.PodStats{pod("old", 1, time.Hour), pod("new", 11, 3*time.Second)}, 4 * time.Second, 200},
		{"no figures", []stats.PodStats{{}}, 4 * time.Second, 1},
	} {
		node := usage.sum(round.pods, sets.New[types.UID]("old", "new"), metav1.Unix(int64(10+i), 0))
		cpu, memory := time.Duration(*node.CPU.UsageCoreNanoSeconds), *node.Memory.WorkingSetBytes
		if cpu == 0 || cpu.Truncate(time.Second) != round.cpu || memory != round.memory {
			t.Errorf("%s: got %v and %d bytes, want %v and %d", round.what, cpu, memory, round.cpu, round.memory)
		}
	}
}

func TestJobsFiguresAreHeldToItsOwnPod(t *testing.T) {
	view := podView{pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "own"}, Spec: v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}}}
	now := metav1.Now()
	got := view.adoptStats(stats.PodStats{
		PodRef:     stats.PodReference{Name: "another"},
		Containers: []stats.ContainerStats{{Name: "main", CPU: &stats.CPUStats{}}, {Name: "main"}, {Name: "invented"}},
	}, now)
	if got.PodRef.Name != "own" || len(got.Containers) != 1 || !got.Containers[0].CPU.Time.Equal(&now) {
		t.Errorf("got %+v", got)
	}
}

// measuredPod answers for its figures, unless it is stuck.
type measuredPod struct {
	link.Pod
	uid types.UID
}

func (p measuredPod) Stats(ctx context.Context) (*stats.Summary, error) {
	if p.uid == "stuck" {
		<-ctx.Done()
	}
	return &stats.Summary{Pods: []stats.PodStats{{PodRef: stats.PodReference{UID: string(p.uid)}}}}, nil
}

// connectedJobs hands over each job's link.
type connectedJobs struct {
	link.Jobs
	links chan *link.Job
}

func (connectedJobs) Key(types.UID) []byte      { return make([]byte, keySize) }
func (c connectedJobs) Connected(job *link.Job) { c.links <- job }

func TestJobThatDoesNotAnswerIsLeftOutOfTheStats(t *testing.T) {
	t.Parallel()
	listener, err := link.Listen("127.0.0.1:0", slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	jobs := connectedJobs{links: make(chan *link.Job)}
	go func() { _ = listener.Serve(t.Context(), jobs) }()
	p := &slurmProvider{jobs: map[types.UID]*podJob{}}
	for _, uid := range []types.UID{"stuck", "quick"} {
		conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", listener.Port()))
		if err == nil {
			_, err = link.Connect(t.Context(), conn, uid, jobs.Key(uid), measuredPod{uid: uid})
		}
		if err != nil {
			t.Fatal(err)
		}
		p.jobs[uid] = &podJob{uid: uid, link: <-jobs.links, facts: facts{pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: string(uid), UID: uid}}}}
	}
	summary, err := p.Stats(t.Context())
	if err != nil || len(summary.Pods) != 1 || summary.Pods[0].PodRef.Name != "quick" {
		t.Errorf("got %+v, %v", summary, err)
	}
}
