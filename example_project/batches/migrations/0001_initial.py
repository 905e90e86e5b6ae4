import uuid

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("run_id", models.UUIDField(db_index=True)),
                ("position", models.PositiveIntegerField()),
                ("name", models.TextField()),
                ("endpoint", models.TextField()),
                ("input_file_id", models.TextField(blank=True)),
                ("submission", models.TextField(blank=True)),
                ("batch_id", models.TextField(blank=True)),
                ("status", models.TextField(blank=True)),
                ("output_file_id", models.TextField(blank=True)),
                ("error_file_id", models.TextField(blank=True)),
            ],
            options={
                "ordering": ("position",),
            },
        ),
    ]
