package keeper

import (
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// The clock here is synctest's, so the shares are exact.
func TestFloodsShareAThirdOfACoreAndOthersNeverWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const work, span = time.Millisecond, 3 * time.Second
		rests, end := make(chan struct{}, 1), time.Now().Add(span)
		var chunks [4]atomic.Int64
		var group sync.WaitGroup
		for i := range chunks {
			group.Go(func() {
				for flood := paced(rests, func([]byte) { time.Sleep(work) }); time.Now().Before(end); chunks[i].Add(1) {
					flood(nil)
				}
			})
		}
		for modest := paced(rests, func([]byte) { time.Sleep(work) }); time.Now().Before(end); time.Sleep(25 * work) {
			began := time.Now()
			if modest(nil); time.Since(began) != work {
				t.Errorf("a modest stream took %s", time.Since(began))
			}
		}
		group.Wait()
		fair := int64(span/work) / restFactor / int64(len(chunks))
		for i := range chunks {
			if got := chunks[i].Load(); got < fair-5 || got > fair+5 {
				t.Errorf("flood %d passed %d chunks, want about %d", i, got, fair)
			}
		}
	})
}

func TestFloodIsBoundedOnDiskWhileAnotherTaskCompletes(t *testing.T) {
	n := newNode(t)
	flood := n.spec("flood", "yes")
	flood.LogLimits = crilog.Limits{MaxSize: 256 << 10, MaxFiles: 3}
	n.start(flood)
	// A rotation makes its new file before it removes the oldest.
	most := flood.LogLimits.MaxSize * int64(flood.LogLimits.MaxFiles)
	size := func() int64 {
		size := must(crilog.Size(flood.LogPath))
		if size > most+flood.LogLimits.MaxSize {
			t.Fatalf("the flood's log has %d bytes", size)
		}
		return size
	}
	eventually(t, "the flood to fill its files", func() bool { return size() > most/2 })

	n.start(n.shell("other", "seq 20000"))
	eventually(t, "the other task's end", func() bool { size(); return must(n.State("other")).Phase == Exited })
	n.wantExit("other", 0)
	if lines := strings.Count(n.output("other", provider.Stdout), "\n"); lines != 20000 {
		t.Errorf("the other task's log has %d lines", lines)
	}
}
