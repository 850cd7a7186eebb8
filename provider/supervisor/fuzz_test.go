package supervisor

import (
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/records"
)

func FuzzRunID(f *testing.F) {
	f.Add("0a-1b", "app", int32(2147483647))
	f.Fuzz(func(t *testing.T, uid, container string, attempt int32) {
		if strings.Contains(uid+container, "_") {
			return
		}
		id := runID(types.UID(uid), container, attempt)
		if gotUID, gotContainer, gotAttempt := parseRunID(id); string(gotUID) != uid || gotContainer != container || gotAttempt != attempt {
			t.Errorf("%q gives %q, %q, %d", id, gotUID, gotContainer, gotAttempt)
		}
	})
}

// FuzzRecord checks that a pod whose record is accepted can be planned for and brought to its end.
func FuzzRecord(f *testing.F) {
	const pod = `{"pod":{"metadata":{"uid":"uid"},"spec":{"restartPolicy":"Never","initContainers":[{"name":"i"}],"containers":[{"name":"a"}]}},`
	for _, rest := range []string{
		`"sandbox":{"mounted":true,"started":true},"containers":{"i":{"current":{"exit":{"exitCode":0}}},"a":{"current":{"attempt":0,"fault":"liveness"}}}}`,
		`"containers":{"a":{"next":{},"previous":{},"current":{"stopping":{"restart":true}}}},"endBy":"2001-01-01T00:00:00Z"}`,
		`"containers":{"a":null}}`, `"containers":`,
	} {
		f.Add([]byte(pod + rest))
	}
	folder := checkpointStore{records.Folder[podCheckpoint](f.TempDir())}
	path := folder.Path("uid")
	f.Fuzz(func(t *testing.T, content []byte) {
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		r, err := folder.readValid(path)
		if err != nil {
			return
		}
		w := newWorld(v1.PodSpec{})
		w.podCheckpoint = r
		w.stop(time.Second)
		w.pass(time.Minute)
		if !w.status.Finished() {
			t.Errorf("the pod of %s stays %s", content, w.status.Phase)
		}
	})
}
