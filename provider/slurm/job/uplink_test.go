//go:build linux

package job

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// testAgent knows one key, and keeps the last Report.
type testAgent struct {
	key    []byte
	report *latest[*spool.Report]
}

func (a testAgent) Key(types.UID) []byte                       { return a.key }
func (a testAgent) Connected(*link.Job)                        {}
func (a testAgent) Reported(_ types.UID, report *spool.Report) { a.report.set(report) }
func (a testAgent) DialExport(context.Context, types.UID, types.NamespacedName, int32) (io.ReadWriteCloser, error) {
	return nil, provider.ErrNotFound
}

func (a testAgent) Refresh(context.Context, types.UID) (*spool.Manifest, error) {
	return nil, errors.ErrUnsupported
}

func serveAgent(ctx context.Context, t *testing.T, key []byte) (testAgent, string) {
	listener, err := link.Listen("127.0.0.1:0", slog.New(slog.DiscardHandler))
	must(t, err)
	agent := testAgent{key, newLatest(&spool.Report{})}
	go func() { _ = listener.Serve(ctx, agent) }()
	return agent, fmt.Sprint("127.0.0.1:", listener.Port())
}

func TestReportsReachAMovedAgentPastWrongAddresses(t *testing.T) {
	t.Parallel()
	dir, key, log := newJobDir(t), []byte(strings.Repeat("k", 32)), slog.New(slog.DiscardHandler)
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer silent.Close()
	_, another := serveAgent(t.Context(), t, []byte(strings.Repeat("x", 32)))
	firstLife, stopFirst := context.WithCancel(t.Context())
	defer stopFirst()
	first, address := serveAgent(firstLife, t, key)
	must(t, dir.Node().WriteAgent([]string{silent.Addr().String(), another, address}))

	// The connections come through a channel, as in a job.
	batchEnd, file, err := newChannel()
	must(t, err)
	defer batchEnd.close()
	podEnd, err := openChannel(file)
	must(t, err)
	defer podEnd.close()
	go func() { _ = batchEnd.serve(t.Context()) }()
	reports, uplink := newReporter(dir, firstReport(allocation{JobID: "7"}), log), newUplink(dir, key, podEnd.dial, log)
	go uplink.run(t.Context(), deadPod{}, reports)
	if !first.report.await(t.Context(), time.Minute, func(r *spool.Report) bool { return r.JobID == "7" }) {
		t.Fatal("the agent got no report")
	}

	stopFirst()
	if !uplink.state.await(t.Context(), time.Minute, func(state linkState) bool { return state.away }) {
		t.Fatal("the link has outlasted its agent")
	}
	for range maxEvents + 1 {
		reports.addEvent(provider.Event{Message: strings.Repeat("é", maxEventMessage)})
	}
	reports.change(func(r *spool.Report) { r.Final = true })
	second, address := serveAgent(t.Context(), t, key)
	must(t, dir.Node().WriteAgent([]string{address}))
	if !second.report.await(t.Context(), time.Minute, func(r *spool.Report) bool { return r.Final }) {
		t.Fatal("the moved agent got no report")
	}
	if events := second.report.get().Events; len(events) != maxEvents || events[0].Sequence != 2 || len(events[0].Message) > maxEventMessage+len("...") {
		t.Errorf("got %d events, from number %d on", len(events), events[0].Sequence)
	}
}
