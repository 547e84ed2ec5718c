//! What a group counts.

use metrics_exporter_prometheus::PrometheusBuilder;
use tensorduct::metrics::set_default_local_recorder;

use super::*;

#[tokio::test(start_paused = true)]
async fn operations_are_counted_by_kind_and_outcome() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = set_default_local_recorder(&recorder);
    let groups = fixed(&cluster(), 2).await;
    for result in join_all(groups.iter().map(Group::barrier)).await {
        result.unwrap();
    }
    let mut tensor = TensorMut::zeros(DType::F32, &[1]).unwrap();
    groups[0].broadcast(&mut tensor, 7).await.unwrap_err();

    let text = recorder.handle().render();
    for line in [
        r#"tensorduct_group_operations_total{operation="barrier",outcome="ok"} 2"#,
        r#"tensorduct_group_operations_total{operation="broadcast",outcome="invalid_input"} 1"#,
        r#"tensorduct_group_operation_duration_seconds_count{operation="barrier"} 2"#,
    ] {
        assert!(text.contains(line), "{text}");
    }
}
