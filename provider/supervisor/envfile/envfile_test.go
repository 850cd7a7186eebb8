package envfile

import (
	"context"
	"fmt"
	"io/fs"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func filesOf(texts map[string]string) (files *Files, reads *int) {
	pod := &v1.Pod{Spec: v1.PodSpec{Volumes: []v1.Volume{
		{Name: "v", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}},
		{Name: "host", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{}}},
	}}}
	reads = new(0)
	return New(pod, func(_ context.Context, _, path string) ([]byte, error) {
		*reads++
		if text, found := texts[path]; found {
			return []byte(text), nil
		}
		return nil, &fs.PathError{Op: "open", Path: "/on/the/host", Err: syscall.ENOENT}
	}), reads
}

func TestSyntax(t *testing.T) {
	for text, want := range map[string]string{
		"K=plain":                          "plain",
		"  K = a b \t\n":                   "a b",
		"# K=no\n\n \t\nJ=1\nK=a=b # c":    "a=b # c",
		"K=first\nK=second":                "first",
		"K=1\nnonsense":                    "1",
		"K=a \\\n   b\\\n c\nJ=1":          "a b c",
		"K=\\\n a":                         "a",
		`K="double"`:                       `"double"`,
		"K=it's":                           "it's",
		"K=#ff0000":                        "#ff0000",
		"K=":                               "",
		"K= # none":                        "",
		"K=''":                             "",
		`K=' $(A) \n "b" #\' # comment`:    ` $(A) \n "b" #\`,
		"K = 'spaced'":                     "spaced",
		"K='one\n\n# two\\\n three'":       "one\n\n# two\\\n three",
		"J='\nK=inside\n'\nK=outside":      "outside",
		"\ufeffK=marked\r\nJ=1\r\n":        "marked",
		"J=a\\\r\nb\r\nK='one\r\ntwo'\r\n": "one\ntwo",
		"K=cut\r":                          "cut",
		"K=\xff":                           "\xff",
	} {
		files, _ := filesOf(map[string]string{"f": text})
		if got, present, err := files.Value(t.Context(), &v1.FileKeySelector{VolumeName: "v", Path: "f", Key: "K"}); got != want || !present || err != nil {
			t.Errorf("%q: got %q, %v and %v, want %q", text, got, present, err, want)
		}
	}
}

func TestMistakesAreNamedAndNeverQuoted(t *testing.T) {
	for text, want := range map[string]string{
		"J=1\nhunter2\nK=1":                           "line 2: it has no equals sign",
		"=hunter2\nK=1":                               "line 1: it has no name",
		"J='a\nb'\nK='hunter2\n":                      "line 3: its quote is never closed",
		"K='hunter2'#":                                "line 1: something follows the closing quote",
		"K=hunter2\\\n\nJ=1":                          "line 1: nothing continues it",
		"K=hunter2\\\n#\n":                            "line 1: nothing continues it",
		"K=hunter2\\":                                 "line 1: nothing continues it",
		"\xff\xfeK\x00=\x001\x00":                     "UTF-16",
		"K=" + strings.Repeat("hunter2", 5000):        `value for key "K" exceeds maximum size of 32KB`,
		"K=1\n" + strings.Repeat("#hunter2\n", 1<<17): "at most 1 MiB",
	} {
		files, _ := filesOf(map[string]string{"f": text})
		_, _, err := files.Value(t.Context(), &v1.FileKeySelector{VolumeName: "v", Path: "f", Key: "K", Optional: new(true)})
		if got := fmt.Sprint(err); !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%.30q: got %.200s, want %q", text, got, want)
		}
	}
}

func TestWhatIsMissing(t *testing.T) {
	files, reads := filesOf(map[string]string{"f": "K=1"})
	for ref, want := range map[v1.FileKeySelector]string{
		{VolumeName: "v", Path: "f", Key: "J"}:                         `environment variable key "J" not found in file "f" of volume "v"`,
		{VolumeName: "v", Path: "f", Key: "J", Optional: new(true)}:    "<nil>",
		{VolumeName: "v", Path: "g", Key: "K"}:                         `couldn't parse env file "g" of volume "v": no such file or directory`,
		{VolumeName: "v", Path: "g", Key: "K", Optional: new(true)}:    "<nil>",
		{VolumeName: "host", Path: "f", Key: "K", Optional: new(true)}: `cannot find the emptyDir volume "host" referenced by FileKeyRef`,
		{VolumeName: "v", Path: "f", Key: strings.Repeat("K", 129)}:    "exceeds maximum length of 128 characters",
	} {
		if _, present, err := files.Value(t.Context(), &ref); present || !strings.HasSuffix(fmt.Sprint(err), want) {
			t.Errorf("%+v: got %v and %v, want %s", ref, present, err, want)
		}
	}
	if *reads != 3 {
		t.Errorf("got %d reads, want one of the file that exists and two of the other", *reads)
	}
}
