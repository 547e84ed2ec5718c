//! Properties of KV requests.

use arbitrary::{Result, Unstructured};

use crate::{
    DType, Message, Tensor,
    kv::{
        Init, Rule, ServerConfig,
        protocol::{Addressed, Barrier, Create, Pull, Restore, Save, Selection, Session, Step},
        server::shard::Shard,
        spec::Definition,
    },
    rpc::body::decode,
};

/// No bytes panic a request's decoder, and no request panics a shard. A push is refused exactly
/// when it is wrong, and then changes nothing.
pub(super) fn request(data: &[u8]) {
    let tensors = [Tensor::from(vec![0i64]), Tensor::from(vec![1.0f32])];
    let message = || {
        tensors
            .iter()
            .map(|tensor| ("", tensor.clone()))
            .collect::<Message>()
            .with_metadata(data.to_vec())
    };
    let _ = (decode::<Session>(message(), 0), decode::<Step>(message(), 0));
    let _ = (decode::<Addressed<Pull>>(message(), 0), decode::<Addressed<Barrier>>(message(), 0));
    let _ = (decode::<Addressed<Save>>(message(), 0), decode::<Addressed<Restore>>(message(), 0));
    if let Ok(create) = decode::<Create>(message(), 0) {
        let _ = create.definition.columns(&create.rows);
    }
    let _ = operate(&mut Unstructured::new(data));
}

fn operate(input: &mut Unstructured<'_>) -> Result<()> {
    let dtype = *input.choose(&DType::ALL)?;
    let (total, width) = (input.int_in_range(0..=12)?, input.int_in_range(0..=4)?);
    let rules = [
        Rule::Add,
        Rule::Assign,
        Rule::sgd(0.5),
        Rule::adagrad(0.5),
        Rule::adam(0.5),
        Rule::sgd(f64::NAN),
    ];
    let definition = Definition {
        name: "t".into(),
        dtype,
        shape: vec![total, width],
        rule: input.choose(&rules)?.clone(),
        shared: false,
        refuse_non_finite: false,
    };
    let rows = input.int_in_range(0..=12)?..input.int_in_range(0..=12)?;
    let inits = [Init::Zeros, Init::Constant(3.0), Init::Normal { mean: 0.0, std: 1e30, seed: 1 }];
    let Ok(mut shard) =
        Shard::new(&definition, rows.clone(), input.choose(&inits)?.clone(), &ServerConfig::new(1))
    else {
        return Ok(());
    };
    let whole = |shard: &Shard| shard.pull(&Selection::Range(rows.clone())).unwrap();

    for _ in 0..input.len().min(16) {
        let id = |input: &mut Unstructured<'_>| {
            if input.ratio(1, 16)? { input.arbitrary() } else { input.int_in_range(-1..=12i64) }
        };
        let ids = (0..input.int_in_range(0..=4)?).map(|_| id(input)).collect::<Result<Vec<_>>>()?;
        let shape =
            [ids.len() + usize::from(input.ratio(1, 8)?), width + usize::from(input.ratio(1, 8)?)];
        let given = if input.ratio(1, 8)? { *input.choose(&DType::ALL)? } else { dtype };
        let mut bytes = vec![0; shape[0] * shape[1] * given.size()];
        input.fill_buffer(&mut bytes)?;
        let pushed = Tensor::from_bytes(given, &shape, bytes.into()).unwrap();

        let is_here = |id| usize::try_from(id).is_ok_and(|id| rows.contains(&id));
        let foreign = ids.iter().copied().find(|&id| !is_here(id));
        let here = foreign.is_none();
        let (right, before) =
            (here && given == dtype && shape == [ids.len(), width], whole(&shard));
        let ids = Tensor::from(ids);
        let error = shard.push(&ids, &pushed).err();
        assert_eq!(error.is_none(), right);
        if let Some((id, error)) = foreign.zip(error) {
            assert!(error.to_string().contains(&format!("id {id} ")), "{error}");
        }
        assert!(right || whole(&shard) == before);
        assert_eq!(shard.pull(&Selection::Ids(ids)).is_ok(), here);
    }
    Ok(())
}
