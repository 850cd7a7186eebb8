package plugin

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func tokenVolume() v1.VolumeSource {
	return v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(600))}},
	}}}
}

func setToken(pod *providertest.Pod, issued time.Time, lifetime time.Duration) {
	claims := fmt.Appendf(nil, `{"iat":%d,"exp":%d}`, issued.Unix(), issued.Add(lifetime).Unix())
	pod.Inputs.SetFiles("token", provider.File{Path: "token", Token: true, Data: []byte("e30." + base64.RawURLEncoding.EncodeToString(claims) + ".c2ln")})
}

func TestTokenGetsAWarningBeforeItExpires(t *testing.T) {
	b, agent := setUp(t)
	issued := time.Now().Add(-9 * time.Minute)
	expiring, extended := agent.Add(withVolume(newPod(), "token", tokenVolume())), agent.Add(withVolume(newPod(), "token", tokenVolume()))
	setToken(expiring, issued, 10*time.Minute)
	setToken(extended, issued, 365*24*time.Hour)
	expiring.AwaitReady()
	extended.AwaitReady()
	wantWarnings := func(count int) {
		t.Helper()
		eventually(t, "the warning", func() bool { return len(eventsOf(agent, reasonTokenExpiring)) >= count })
		b.awaitPolls(t, 5)
		events := eventsOf(agent, reasonTokenExpiring)
		last := events[len(events)-1]
		if len(events) != count || !last.Warning || last.Pod.UID != expiring.Spec.UID ||
			!strings.Contains(last.Message, issued.Add(10*time.Minute).UTC().Format(time.RFC3339)) {
			t.Fatalf("got %+v, want %d", events, count)
		}
	}
	wantWarnings(1)

	// A later agent is given newer tokens than the job has.
	setToken(expiring, time.Now(), 10*time.Minute)
	agent.Reopen()
	wantWarnings(2)

	failOver(t, agent)
	for _, pod := range []*providertest.Pod{expiring, extended} {
		pod.Spec.Status.StartTime = &metav1.Time{Time: issued}
		pod.Sync()
	}
	wantWarnings(3)
}
