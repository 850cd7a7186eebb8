package inputs

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
)

func fieldFile(path, field string) v1.DownwardAPIVolumeFile {
	return v1.DownwardAPIVolumeFile{Path: path, FieldRef: &v1.ObjectFieldSelector{FieldPath: field}}
}

func TestFiles(t *testing.T) {
	configMap := func(name string, optional bool, items ...v1.KeyToPath) v1.VolumeSource {
		return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: named(name), Optional: &optional, Items: items}}
	}
	blob, absent := v1.KeyToPath{Key: "blob", Path: "./x//y"}, v1.KeyToPath{Key: "z", Path: "z"}
	inCluster(t, sampleSources(), func(_ *testing.T, c *cluster) {
		in := c.For(testPod("p"))
		c.wantFiles(in, configMap("settings", false), "a=1", "b=$(a)", "blob=\x00\xff")
		c.wantFiles(in, configMap("settings", true, blob, absent), "x/y=\x00\xff")
		c.wantFiles(in, configMap("settings", false, blob, absent), "configmap references non-existent config key: z")
		c.wantFiles(in, configMap("gone", false), `configmap "gone" not found`)
		c.wantFiles(in, configMap("gone", true, absent))
		c.wantFiles(in, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}, `volume "volume" takes no files from the cluster`)
		c.wantFiles(in, v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
			fieldFile("labels", "metadata.labels"), fieldFile("annotations", "metadata.annotations"),
		}}}, `annotations=example.com/note="a \"b\"\nc"`, "labels=app=\"shop\"\ntier=\"web\"")
	})
}

func TestProjectedVolumeMergesItsSources(t *testing.T) {
	inCluster(t, sampleSources(), func(t *testing.T, c *cluster) {
		projected := &v1.ProjectedVolumeSource{DefaultMode: new(int32(0o440)), Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
			{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: named("settings"), Items: []v1.KeyToPath{
				{Key: "a", Path: "a"}, {Key: "a", Path: "run", Mode: new(int32(0o755))},
			}}},
			{Secret: &v1.SecretProjection{LocalObjectReference: named("login")}},
			{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{fieldFile("namespace", "metadata.namespace")}}},
		}}
		files, err := c.For(testPod("p")).Files(t.Context(), &v1.Volume{VolumeSource: v1.VolumeSource{Projected: projected}})
		equal(t, nil, err)
		equal(t, []provider.File{
			{Path: "a", Data: []byte("hunter2"), Mode: 0o440},
			{Path: "namespace", Data: []byte("ns"), Mode: 0o440},
			{Path: "run", Data: []byte("1"), Mode: 0o755},
			{Path: "token", Data: []byte("#1 robot p/p-uid [] 3600s"), Mode: 0o440, Token: true},
		}, files)
	})
}

func TestVersionFollowsOnlyWhatDownwardFilesRead(t *testing.T) {
	inCluster(t, nil, func(t *testing.T, c *cluster) {
		volume := v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
			fieldFile("app", "metadata.labels['app']"),
			{Path: "cpu", ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: "main", Resource: "limits.cpu"}},
		}}}
		pod := testPod("p")
		pod.Spec.Containers, pod.Spec.Volumes = []v1.Container{{Name: "main"}}, []v1.Volume{{VolumeSource: volume}}
		in := c.For(pod)
		bumps := func(change func()) bool {
			pod = pod.DeepCopy()
			change()
			before := in.FilesVersion()
			return c.For(pod).FilesVersion() != before
		}
		equal(t, false, bumps(func() { pod.Labels["tier"] = "db" }))
		equal(t, true, bumps(func() { pod.Labels["app"] = "bank" }))
		c.wantFiles(in, volume, "app=bank", "cpu=4")
		equal(t, true, bumps(func() { pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{"cpu": resource.MustParse("2")} }))
		c.wantFiles(in, volume, "app=bank", "cpu=2")
	})
}
