package leader

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// The end-to-end tests cannot come between the end of a term and its release.
func TestReleaseFreesOnlyThisAgentsLease(t *testing.T) {
	for name, c := range map[string]struct {
		successor string
		conflict  bool
	}{
		"after a late renewal": {conflict: true},
		"after a takeover":     {successor: "another"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := fake.NewSimpleClientset()
				election := New(Options{
					Client: client.CoordinationV1(), Namespace: "ns", Name: "lead", Log: slog.New(slog.DiscardHandler),
					Timings: Timings{LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second},
				})
				ctx, stop := context.WithCancel(t.Context())
				defer stop()
				must(t, election.Run(ctx, stop))

				leases := client.CoordinationV1().Leases("ns")
				lease, err := leases.Get(t.Context(), "lead", metav1.GetOptions{})
				must(t, err)
				if c.successor != "" {
					lease.Spec.HolderIdentity = &c.successor
					_, err = leases.Update(t.Context(), lease, metav1.UpdateOptions{})
					must(t, err)
				}
				client.PrependReactor("update", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
					refuse := c.conflict
					c.conflict = false
					return refuse, lease, apierrors.NewConflict(coordinationv1.Resource("leases"), "lead", errors.New("it was renewed"))
				})

				election.Release()
				lease, err = leases.Get(t.Context(), "lead", metav1.GetOptions{})
				must(t, err)
				if holder := *lease.Spec.HolderIdentity; holder != c.successor || election.Leading() {
					t.Errorf("the holder is %q and Leading is %v, want %q and false", holder, election.Leading(), c.successor)
				}
			})
		})
	}
}

func TestLeadUntilReplacedOutlastsAnOutageAndARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		var away atomic.Bool
		client.PrependReactor("*", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
			return away.Load(), nil, errors.New("no answer")
		})
		run := func(ctx context.Context) (*Election, chan error) {
			election := New(Options{
				Client: client.CoordinationV1(), Namespace: "ns", Name: "lead", Log: slog.New(slog.DiscardHandler), Identity: "pod", UntilReplaced: true,
				Timings: Timings{LeaseDuration: 5 * time.Second, RenewDeadline: 3 * time.Second, RetryPeriod: time.Second},
			})
			ended := make(chan error, 1)
			go func() { ended <- election.Run(ctx, func() {}) }()
			synctest.Wait()
			return election, ended
		}
		first, crash := context.WithCancel(t.Context())
		_, ended := run(first)
		crash()
		must(t, <-ended)
		election, ended := run(t.Context())
		if !election.Leading() {
			t.Fatal("the restarted process does not lead at once")
		}

		away.Store(true)
		time.Sleep(time.Minute)
		if !election.Leading() || election.Check() == nil {
			t.Fatalf("in an outage, Leading is %v and Check gives %v", election.Leading(), election.Check())
		}
		away.Store(false)
		must(t, election.Confirm(t.Context()))
		time.Sleep(3 * time.Second)
		must(t, election.Check())

		away.Store(true)
		time.Sleep(time.Minute)
		leases := coordinationv1.SchemeGroupVersion.WithResource("leases")
		must(t, client.Tracker().Update(leases, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "lead"}, Spec: coordinationv1.LeaseSpec{HolderIdentity: new("another")},
		}, "ns"))
		away.Store(false)
		if err := election.Confirm(t.Context()); !errors.Is(err, ErrLost) {
			t.Errorf("before its next renewal, the lead is confirmed with %v", err)
		}
		if err := <-ended; !errors.Is(err, ErrLost) || election.Leading() {
			t.Errorf("after a takeover, got %v", err)
		}
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
