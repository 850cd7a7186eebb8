package link

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/vkubelet/vkubelet/provider"
)

// Running jobs speak what the golden file says. Lines and fields may be added to it, and none changed.
func TestProtocolIsThatOfEarlierJobs(t *testing.T) {
	c, err := newCredentials(uid, keyOf(uid))
	must(t, err)
	var got strings.Builder
	fmt.Fprintln(&got, c.jobGreeting())
	fmt.Fprintln(&got, "agent", ssh.FingerprintSHA256(c.agent.PublicKey()))
	fmt.Fprintln(&got, "job", ssh.FingerprintSHA256(c.job.PublicKey()))
	fmt.Fprintln(&got, algorithms().KeyExchanges, algorithms().Ciphers)
	fmt.Fprintln(&got, callManifest, callLogs, callExec, callAttach, callDial, callStats, callReport, callRefresh)
	fmt.Fprintln(&got, noticeEnd, noticeConnected, noticeResize, noticeResult)
	fmt.Fprintln(&got, slices.Sorted(maps.Keys(errorKinds())))
	framed, err := encodeMessage(emptyRequest{}, maxRequestSize)
	must(t, err)
	fmt.Fprintf(&got, "%q\n", framed)

	lines := json.NewEncoder(&got)
	must(t, lines.Encode(logsRequest{"main", provider.LogOptions{
		Previous: true, Follow: true, Timestamps: true, Since: time.Unix(1, 2).UTC(), SinceSeconds: 3, TailLines: new(int64(4)), LimitBytes: 5, Stream: provider.Stderr,
	}}))
	must(t, lines.Encode(commandRequest{"main", [][]byte{[]byte("sh")}, true, true, true, true}))
	must(t, lines.Encode(dialRequest{8888}))
	must(t, lines.Encode(provider.TerminalSize{Width: 80, Height: 24}))
	must(t, lines.Encode([]result{resultOf(nil), resultOf(provider.ErrNotFound), resultOf(&provider.ExitError{Code: 3})}))
	fmt.Fprintln(&got, callDialPod, callDialExport, noticeRead, minWindow)
	must(t, lines.Encode(exportRequest{"shop", "db", 5432}))

	want, err := os.ReadFile("testdata/protocol.golden")
	must(t, err)
	equal(t, "the protocol", got.String(), string(want))
}
