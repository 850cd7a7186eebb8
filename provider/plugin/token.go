package plugin

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonTokenExpiring = "TokenExpiring"
	defaultTokenSeconds = 3600
)

// tokenLife is the validity of the first of a pod's service-account tokens to expire.
type tokenLife struct {
	Issued  time.Time `json:"issued"`
	Expires time.Time `json:"expires"`
}

func (t tokenLife) known() bool { return !t.Expires.IsZero() }

// orShorter returns whichever expires first: t, or a token among the volume's files.
func (t tokenLife) orShorter(volume *v1.Volume, files []provider.File) tokenLife {
	for _, source := range tokenSources(volume) {
		asked := source.ServiceAccountToken
		i := slices.IndexFunc(files, func(f provider.File) bool { return f.Token && f.Path == path.Clean(asked.Path) })
		if i < 0 {
			continue
		}
		if life := lifeOf(string(files[i].Data), asked); !t.known() || life.Expires.Before(t.Expires) {
			t = life
		}
	}
	return t
}

func tokenSources(volume *v1.Volume) []v1.VolumeProjection {
	all := slices.Clone(ptr.Deref(volume.Projected, v1.ProjectedVolumeSource{}).Sources)
	return slices.DeleteFunc(all, func(s v1.VolumeProjection) bool { return s.ServiceAccountToken == nil })
}

// lifeOf prefers the token's own claims, as the API server may grant more or less than
// was asked. It usually extends a pod's default token to a year.
func lifeOf(token string, asked *v1.ServiceAccountTokenProjection) tokenLife {
	var claims struct{ Iat, Exp int64 }
	if parts := strings.Split(token, "."); len(parts) == 3 {
		payload, err := base64.RawURLEncoding.DecodeString(parts[1])
		if err == nil && json.Unmarshal(payload, &claims) == nil && claims.Iat > 0 && claims.Exp > claims.Iat {
			return tokenLife{time.Unix(claims.Iat, 0), time.Unix(claims.Exp, 0)}
		}
	}
	issued := now().Time
	return tokenLife{issued, issued.Add(time.Duration(ptr.Deref(asked.ExpirationSeconds, defaultTokenSeconds)) * time.Second)}
}

// estimateToken is for a job whose checkpoint lacks its tokens. They last as long
// as fresh ones would, and are no older than the pod's start.
func (p *plugin) estimateToken(ctx workerContext, j *podJob) {
	pod, in := j.pod, j.inputs
	inputsCtx, cancel := context.WithTimeout(ctx.run, p.settings.Timeout)
	defer cancel()
	var fresh tokenLife
	var err error
	p.unlocked(func() { fresh, err = freshToken(inputsCtx, pod, in) })
	if err != nil {
		p.queue.AddAfter(j.uid, j.backoff.Step())
		return
	}
	j.tokenChecked = true
	if fresh.known() {
		issued := ptr.Deref(pod.Status.StartTime, pod.CreationTimestamp).Time
		j.token = tokenLife{issued, issued.Add(fresh.Expires.Sub(fresh.Issued))}
		j.dirty = true
	}
}

func freshToken(ctx context.Context, pod *v1.Pod, in provider.Inputs) (fresh tokenLife, err error) {
	for _, volume := range mountedFiles(pod) {
		sources := tokenSources(volume)
		if len(sources) == 0 {
			continue
		}
		tokens := &v1.Volume{Name: volume.Name, VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: sources}}}
		files, err := in.Files(ctx, tokens)
		if err != nil {
			return tokenLife{}, err
		}
		fresh = fresh.orShorter(tokens, files)
	}
	return fresh, nil
}

// warnOfToken warns at the last poll before the kubelet would have renewed the token.
func (p *plugin) warnOfToken(j *podJob) {
	due := j.token.Expires.Add(-j.token.Expires.Sub(j.token.Issued) / 5)
	if j.token.known() && !j.warnedOfToken && time.Until(due) <= p.settings.PollPeriod {
		j.warnedOfToken = true
		p.warn(j, reasonTokenExpiring, fmt.Sprintf(
			"A service-account token is valid only until %s, and a plugin cannot renew it. A longer job needs a higher expirationSeconds.",
			j.token.Expires.UTC().Format(time.RFC3339)))
	}
}
